-- The operations that storage/counters.py describes. Needs lists, claims, push, values and finish.

local function read_json(name)
  local text = call('GET', P .. 'value:' .. name)
  return text and cjson.decode(text) or {}
end

-- cjson would round numbers to 14 digits, and write an empty list as an object.
local function to_json(item)
  if type(item) == 'number' then return string.format('%.17g', item) end
  if type(item) ~= 'table' then return cjson.encode(item) end
  local parts = {}
  if #item > 0 or next(item) == nil then
    for i, one in ipairs(item) do parts[i] = to_json(one) end
    return '[' .. table.concat(parts, ',') .. ']'
  end
  for name, one in pairs(item) do parts[#parts + 1] = cjson.encode(name) .. ':' .. to_json(one) end
  return '{' .. table.concat(parts, ',') .. '}'
end

local function number_of(field) return field == true and 1 or tonumber(field) or 0 end

local function is_within(bound)
  local fields, sum = read_json(bound.name), 0
  for field, weight in pairs(bound.weights) do sum = sum + weight * number_of(fields[field]) end
  return sum >= (tonumber(bound.at_least) or sum) and sum <= (tonumber(bound.at_most) or sum)
end

local function increment(change)
  local fields = read_json(change.name)
  for field, amount in pairs(change.amounts) do
    if type(amount) == 'table' then
      local list = fields[field] or {}
      for i, one in ipairs(amount) do list[i] = (list[i] or 0) + one end
      fields[field] = list
    else
      fields[field] = number_of(fields[field]) + amount
    end
  end
  for field, new in pairs(change.fields) do fields[field] = new end
  set_value(change, next(fields) and to_json(fields) or '{}')
end

local function set_of(keys)
  local set = {}
  for _, key in ipairs(keys) do set[tonumber(key)] = true end
  return set
end

local function filter(items, keeps)
  local kept = {}
  for _, item in ipairs(items) do
    if keeps(item) then kept[#kept + 1] = item end
  end
  return kept
end

local function free(name, keys)
  local semaphore, freed = read_json(name), set_of(keys)
  if not semaphore.holders then return end
  semaphore.holders = filter(semaphore.holders, function(holder) return not freed[holder[1]] end)
  if #semaphore.holders > 0 then
    set_value({name = name}, to_json(semaphore))
  else
    call('DEL', P .. 'value:' .. name)
  end
  for _, waiting in ipairs(semaphore.lines) do wake(waiting[1], waiting[2], #keys, 0) end
end

-- Returns how many places the holders have, and the serial tokens that are still among them.
local function places_held(holders, is_serial)
  local count, serial, seen = 0, {}, {}
  for _, holder in ipairs(holders) do
    local token = holder[2]
    if not seen[token] then count = count + 1 end
    if is_serial[token] and not seen[token] then seen[token], serial[#serial + 1] = true, token end
  end
  return count, serial
end

local function read_semaphore(limit, wanted)
  local state, groups, asking, is_serial = read_json(limit.name), wanted.groups, {}, {}
  local token = groups[1][1][2]
  for _, group in ipairs(groups) do asking[group[1][1]] = true end
  for _, one in ipairs(state.serial or {}) do is_serial[one] = one ~= token end
  state.lines = state.lines or {}
  state.holders = filter(state.holders or {}, function(holder) return not asking[holder[1]] end)
  if places_held(state.holders, is_serial) + (wanted.is_serial and 1 or #groups) > limit.places then
    state.holders = filter(state.holders, function(holder)
      return holds(string.format('%d', holder[1]), holder[2])
    end)
  end
  local used, serial = places_held(state.holders, is_serial)
  local room = math.max(0, limit.places - used)
  if wanted.is_serial and room > 0 then
    room, serial[#serial + 1] = #groups + (room > 1 and limit.wakes or 0), token
  end
  state.serial = serial[1] and serial
  return state, room
end

local function read_window(name)
  return filter(read_json(name), function(slice) return slice[1] > now end)
end

-- Returns a limit's state, without the places that have become free, and its room.
local function read_limit(limit, wanted)
  if not limit.seconds then return read_semaphore(limit, wanted) end
  local window, used = read_window(limit.name), 0
  for _, slice in ipairs(window) do used = used + slice[2] end
  return window, math.max(0, limit.places - used)
end

local function add_wait_queue(semaphore, wait_queue, queue)
  for _, waiting in ipairs(semaphore.lines) do
    if waiting[1] == wait_queue and waiting[2] == queue then return end
  end
  table.insert(semaphore.lines, {wait_queue, queue})
end

-- Changes `window`, which has only open slices, and writes it.
local function adjust(name, window, ends, places)
  local position = #window + 1
  while position > 1 and window[position - 1][1] > ends - 2e-6 do position = position - 1 end
  if window[position] and window[position][1] < ends + 2e-6 then
    places = places + table.remove(window, position)[2]
  end
  if places > 0 and ends > now then table.insert(window, position, {ends, places}) end
  if #window == 0 then return call('DEL', P .. 'value:' .. name) end
  local ttl = string.format('%d', math.ceil((window[#window][1] - now + 1) * 1000))
  set_value({name = name, ttl = ttl}, to_json(window))
end

local function block(groups, first, wait_queue)
  for i = first, #groups do
    for _, claim in ipairs(groups[i]) do
      local key = string.format('%d', claim[1])
      if holds(key, claim[2]) then
        apply(load(key), {action = 'block', wait_queue = wait_queue})
        end_claims({key})
      end
    end
  end
end

-- Returns the fields of a `Taken`.
local function take(wanted)
  local limits, groups, queue = wanted.limits, wanted.groups, wanted.queue
  local states, rooms, taken, full = {}, {}, #groups, nil
  for i, limit in ipairs(limits) do
    states[i], rooms[i] = read_limit(limit, wanted)
    if rooms[i] < taken then taken, full = rooms[i], limit end
  end
  if full then block(groups, taken + 1, full.wait_queue) end
  local result = {taken, 0, 0}
  for i, limit in ipairs(limits) do
    local state, left = states[i], rooms[i] - taken
    if limit.seconds then
      local ends = math.ceil((now + limit.seconds) / limit.step) * limit.step
      result = {taken, to_json(ends), left}
      if taken > 0 then adjust(limit.name, state, ends, taken) end
    elseif taken > 0 or left == 0 then
      for n = 1, taken do table.insert(state.holders, groups[n][1]) end
      add_wait_queue(state, limit == full and limit.wait_queue or limit.name, queue)
      set_value({name = limit.name}, to_json(state))
    end
    if left > 0 and limit.wakes > 0 and taken > 0 then
      wake(limit.wait_queue, queue, math.min(left, limit.wakes), 0)
    elseif left > 0 and limit.wakes > 0 then
      wake(limit.wait_queue, queue, 1, limit.pause)
    elseif left == 0 and limit.seconds and (limit == full or limit.wakes > 0) then
      wake(limit.wait_queue, queue, 1, state[1][1] - now)
    end
  end
  return result
end
