#!lua
-- Cache committed decisions. KEYS: one per decision. ARGV: the TTL in seconds, then their values, space-separated.
-- A key that exists is kept: it has the same decision, or a link has blocked it.
local index = 0
for value in string.gmatch(ARGV[2], '%S+') do
  index = index + 1
  redis.call('SET', KEYS[index], value, 'NX', 'EX', ARGV[1])
end
return index
