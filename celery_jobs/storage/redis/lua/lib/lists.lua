-- Moving a job into and out of the sorted lists of its state.

local function place(job) return (500 - job.priority) .. job.key end

local function wait_queue_key(name, queue) return P .. 'line:' .. name .. ':' .. queue end

local function leave_wait_queue(name, queue, members)
  local key = wait_queue_key(name, queue)
  each_slice(members, 'ZREM', key)
  if call('EXISTS', key) == 0 then call('ZREM', P .. 'wait_queues', name .. ':' .. queue) end
end

local function group_of(job) return job.queue .. '\0' .. job.name .. '\0' .. job.error end

local function failure(job) return job.failed_at .. job.key end

local function save(job, write) (write or call)('HSET', P .. 'jobs', job.key, cjson.encode(job)) end

local function set_errors(key, errors)
  if errors ~= '' then call('HSET', P .. 'errors', key, errors) end
end

local function stored_bytes(key)
  return call('HSTRLEN', P .. 'messages', key) + call('HSTRLEN', P .. 'errors', key)
end

local function add_usage(key, sign)
  local usage = P .. 'prunable_usage'
  if call('EXISTS', usage) == 1 then
    call('HINCRBY', usage, 'jobs', sign)
    call('HINCRBY', usage, 'bytes', string.format('%d', sign * stored_bytes(key)))
  end
end

-- Put a job that is in no list into those of a state, and save it.
local function enter(job, state, deadline, write)
  write = write or call
  if job.cancelled and state ~= 'failed' then
    state, deadline = 'ready', nil
    write('SADD', P .. 'cancelled:' .. job.queue, job.key)
  end
  job.state = state
  if state == 'failed' then
    job.failed_at = at(0)
    write('ZADD', P .. 'failed', '0', failure(job))
    write('ZADD', P .. 'group:' .. group_of(job), '0', failure(job))
    write('SADD', P .. 'groups', group_of(job))
    if job.prunable then
      write('ZADD', P .. 'prunable', '0', failure(job))
      add_usage(job.key, 1)
    end
  else
    write('ZADD', P .. state .. ':' .. job.queue, '0', place(job))
    if deadline then write('ZADD', P .. 'due:' .. job.queue, deadline, place(job)) end
    if job.line and state ~= 'scheduled' then
      write('ZADD', wait_queue_key(job.line, job.queue), '0', place(job))
    end
    if state ~= 'blocked' then notify[job.queue] = true end
  end
  save(job, write)
end

-- Take a job that is not running out of its lists.
local function leave(job)
  if job.state == 'failed' then
    local group = P .. 'group:' .. group_of(job)
    for _, list in ipairs({P .. 'failed', P .. 'prunable', group}) do
      call('ZREM', list, failure(job))
    end
    if call('EXISTS', group) == 0 then call('SREM', P .. 'groups', group_of(job)) end
    if job.prunable then add_usage(job.key, -1) end
    job.failed_at = nil
    return
  end
  call('ZREM', P .. job.state .. ':' .. job.queue, place(job))
  if job.state ~= 'ready' then call('ZREM', P .. 'due:' .. job.queue, place(job)) end
  if job.line then leave_wait_queue(job.line, job.queue, {place(job)}) end
  if job.cancelled then call('SREM', P .. 'cancelled:' .. job.queue, job.key) end
end

local function delete(jobs)
  local keys, ids = {}, {}
  for i, job in ipairs(jobs) do
    keys[i], ids[i] = job.key, job.id .. '\0' .. job.key
    if job.has_state then
      call('DEL', P .. 'state:' .. job.key)
      call('SREM', P .. 'with_state', job.key)
    end
  end
  for _, hash in ipairs({'jobs', 'messages', 'errors'}) do each_slice(keys, 'HDEL', P .. hash) end
  each_slice(ids, 'ZREM', P .. 'ids')
end
