-- Writing values, and making room for results on a Redis with a memory limit.
--
-- results, chord_results   lists of the stored results, oldest first
-- results_bytes            what the entries of both add up to
-- dropped_results          list of the results that a marker stands in for
--
-- An entry is out of date once its value has expired, or has been deleted or replaced.

local function set_value(new, data)
  local key = P .. 'value:' .. new.name
  if new.ttl then call('SET', key, data, 'PX', new.ttl) else call('SET', key, data) end
end

-- Returns a function that stores a result within `limits`, and says whether the result fitted.
local function result_writer(limits)
  local plain, chords, dropped = P .. 'results', P .. 'chord_results', P .. 'dropped_results'
  local total, memory = P .. 'results_bytes', call('INFO', 'memory')
  local function figure(name) return tonumber(string.match(memory, '\n' .. name .. ':(%d+)')) or 0 end
  -- This includes the new results, which Redis holds as arguments.
  local used = figure('used_memory') - figure('mem_not_counted_for_evict')
  local held = tonumber(call('GET', total)) or 0
  local cost, is_large

  local function value_key(name) return P .. 'value:' .. name end

  -- A set may have taken the name, and an error here would leave the write half done.
  local function size_of(name) return tonumber(redis.pcall('STRLEN', value_key(name))) or math.huge end

  local function drop(entry)
    used = used - entry.size
    if not entry.marker then return call('DEL', value_key(entry.name)) end
    call('SET', value_key(entry.name), entry.marker, 'KEEPTTL')
    if call('RPUSH', dropped, entry.name) > limits.markers then
      local oldest = call('LPOP', dropped)
      if size_of(oldest) <= limits.marker_bytes then call('DEL', value_key(oldest)) end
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
    if size_of(entry.name) == entry.size then
      if not must_go(entry) then return false end
      drop(entry)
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

  return function(new, data)
    cost, is_large = #data + limits.overhead, #data > limits.small
    -- Older results stay if the new one would not fit even without them.
    if not is_large or used - held <= limits.ceiling then
      for _ = 1, limits.steps do
        if not (shift(chords, if_crowded) or shift(plain, if_crowded) or shift(chords, if_full)) then
          break
        end
      end
    end
    if call('EXISTS', plain, chords) == 0 then held = 0 end
    local fits = not is_large or used <= limits.ceiling
    local entry = {name = new.name, size = #data, marker = new.marker, pin = new.pin}
    set_value(new, fits and data or '')
    if fits then
      call('RPUSH', entry.pin and chords or plain, cjson.encode(entry))
      held = held + cost
    else
      drop(entry)
    end
    call('SET', total, string.format('%d', held))
    for _, key in ipairs({plain, chords, dropped, total}) do
      if new.ttl then call('PEXPIRE', key, new.ttl) else call('PERSIST', key) end
    end
    return fits
  end
end

-- Returns the names of the results that did not fit. Without `limits`, all of them fit.
local function write_values(values, limits)
  local dropped, write_result = {}, nil
  for _, new in ipairs(values) do
    if not new.data then
      call('DEL', P .. 'value:' .. new.name)
    elseif new.is_result and limits then
      write_result = write_result or result_writer(limits)
      if not write_result(new, ARGV[new.data]) then dropped[#dropped + 1] = new.name end
    else
      set_value(new, ARGV[new.data])
    end
  end
  return dropped
end
