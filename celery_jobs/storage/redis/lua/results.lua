-- Results on a Redis with a memory limit.
--
-- results, chord_results   lists of the stored results, oldest first
-- results_bytes            what the entries of both add up to
-- dropped_results          list of the results that a marker stands in for
--
-- An entry is out of date once its value has expired, or has been deleted or replaced.

-- name: set_result
local limits, size = request.limits, #ARGV[2]
local plain, chords, dropped = P .. 'results', P .. 'chord_results', P .. 'dropped_results'
local total = P .. 'results_bytes'
local memory = call('INFO', 'memory')
local function figure(name) return tonumber(string.match(memory, '\n' .. name .. ':(%d+)')) or 0 end
-- This includes the new result, which Redis holds as an argument.
local used = figure('used_memory') - figure('mem_not_counted_for_evict')
local held = tonumber(call('GET', total)) or 0
local cost, is_large = size + limits.overhead, size > limits.small
allow_when_full()

local function value_key(name) return P .. 'value:' .. name end

local function store(value)
  call('SET', value_key(request.name), value)
  if request.ttl then call('PEXPIRE', value_key(request.name), request.ttl) end
end

local function drop(entry)
  if not entry.marker then return call('DEL', value_key(entry.name)) end
  call('SET', value_key(entry.name), entry.marker, 'KEEPTTL')
  if call('RPUSH', dropped, entry.name) > limits.markers then
    local oldest = value_key(call('LPOP', dropped))
    if call('STRLEN', oldest) <= limits.marker_bytes then call('DEL', oldest) end
  end
end

local function is_short_of_room(level)
  return (used > level and held + cost > limits.share) or (is_large and used > limits.ceiling)
end

-- Remove a list's first entry if it is out of date, or if `must_go` says so.
local function shift(list, must_go)
  local text = call('LINDEX', list, 0)
  if not text then return false end
  local entry = cjson.decode(text)
  if call('STRLEN', value_key(entry.name)) == entry.size then
    if not must_go(entry) then return false end
    drop(entry)
    used = used - entry.size
  end
  call('LPOP', list)
  held = math.max(0, held - entry.size - limits.overhead)
  return true
end

local function if_crowded(entry)
  return is_short_of_room(limits.crowded)
    and not (entry.pin and call('EXISTS', value_key(entry.pin)) == 1)
end

local function if_full() return is_short_of_room(limits.ceiling) end

-- Older results stay if the new one would not fit even without them.
if not is_large or used - held <= limits.ceiling then
  for _ = 1, limits.steps do
    if not (shift(chords, if_crowded) or shift(plain, if_crowded) or shift(chords, if_full)) then
      break
    end
  end
end
if call('EXISTS', plain, chords) == 0 then held = 0 end
local kept = not is_large or used <= limits.ceiling
local entry = {name = request.name, size = size, marker = request.marker, pin = request.pin}
store(kept and ARGV[2] or '')
if kept then
  call('RPUSH', entry.pin and chords or plain, cjson.encode(entry))
  held = held + cost
else
  drop(entry)
end
call('SET', total, string.format('%d', held))
for _, key in ipairs({plain, chords, dropped, total}) do
  if request.ttl then call('PEXPIRE', key, request.ttl) else call('PERSIST', key) end
end
return kept and 1 or 0
