#!lua flags=allow-oom
-- Replace cached decisions with a placeholder. KEYS: one per decision. ARGV: the placeholder, its TTL in milliseconds.
-- It runs in a full Redis too, which still serves the decisions that it replaces.
for _, key in ipairs(KEYS) do
  redis.call('SET', key, ARGV[1], 'PX', ARGV[2])
end
return #KEYS
