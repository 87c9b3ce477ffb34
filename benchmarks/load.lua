-- wrk script that replaces <unit>, <request> and <experiment> in the path and the body with numbers. Arguments:
--   1-3  method, path and body
--   4    unit_count: the number of unit ids to cycle through, or 0 to never repeat one
--   5    experiment_count: the number of experiments to cycle through, or 0 if there is no <experiment>
--   6    mix_new_units: "True" to use a new unit id in every second request
local sample_request, template, unit_count, experiment_count, mix_new_units, has_request_number
local request_count = 0

function init(args)
  unit_count, experiment_count, mix_new_units = tonumber(args[4]), tonumber(args[5]), args[6] == "True"
  -- Placeholders expand to a fixed width, so Content-Length is computed once, from a sample body.
  local body = args[3]:gsub("<unit>", "000000000"):gsub("<request>", "000000000"):gsub("<experiment>", "000")
  has_request_number = args[3]:find("<request>")
  wrk.headers["Content-Type"] = "application/json"
  sample_request = wrk.format(args[1], args[2], nil, body)
  template = sample_request:sub(1, #sample_request - #body) .. args[3]
end

function request()
  local unit = unit_count > 0 and request_count % unit_count or request_count
  if mix_new_units and request_count % 2 == 0 then unit = 500000000 + request_count end
  request_count = request_count + 1
  local text = template:gsub("<unit>", string.format("%09d", unit))
  if has_request_number then
    text = text:gsub("<request>", string.format("%09d", request_count))
  end
  if experiment_count > 0 then
    text = text:gsub("<experiment>", string.format("%03d", unit % experiment_count))
  end
  return text
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format('{"requests": %d, "seconds": %f, "failed": %d, "p50": %f, "p99": %f}\n',
    summary.requests, summary.duration / 1e6, errors.connect + errors.read + errors.write + errors.status + errors.timeout,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
