-- Put in front of every script, but for the functions that it does not use. Each is a paragraph.
--
-- KEYS[1] is the prefix of all keys. Its hash tag keeps them in one slot of a Redis Cluster.
-- ARGV[1] is the request as JSON; a message or value in it is the number of a later ARGV.
--
-- jobs, messages, errors   hashes by job key; jobs holds the other fields as JSON
-- tokens, running          a running job's token, and its lease's end
-- ready:Q, scheduled:Q,    sorted by "place": the priority, reversed, and then the key
--   blocked:Q, line:L:Q
-- due:Q                    places by the time at which they become ready
-- failed, prunable, group:G   sorted by the time of failure and then the key
-- prunable_usage           the count and bytes of the prunable failures, once they have been counted
-- ids                      "id NUL key"
--
-- Numbers that need over 14 digits travel as text: Lua would round them.

local P = KEYS[1]
local request = cjson.decode(ARGV[1])
local call = redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local news, deferred = {}, {}

local function at(delay) return string.format('%.6f', now + delay) end

local function place(job) return (500 - job.priority) .. job.key end

local function key_of(member) return string.sub(member, -13) end

local function line_key(line, queue) return P .. 'line:' .. line .. ':' .. queue end

local function group_of(job) return job.queue .. '\0' .. job.name .. '\0' .. job.error end

local function failure(job) return job.failed_at .. job.key end

-- Lua can pass only a few thousand arguments to one call.
local function each_slice(items, command, key)
  local replies = {}
  for first = 1, #items, 2000 do
    local reply = call(command, key, unpack(items, first, math.min(first + 1999, #items)))
    if type(reply) == 'table' then
      for i = 1, #reply do replies[first + i - 1] = reply[i] end
    end
  end
  return replies
end

-- Like call, for writes that can share a command with others to the same key. They wait for settle.
local function defer(command, key, a, b)
  local pending = deferred[key]
  if not pending then
    pending = {command = command}
    deferred[key] = pending
  end
  pending[#pending + 1] = a
  pending[#pending + 1] = b
end

local function settle()
  for key, pending in pairs(deferred) do each_slice(pending, pending.command, key) end
  deferred = {}
end

local function load(key)
  local text = call('HGET', P .. 'jobs', key)
  return text and cjson.decode(text)
end

local function save(job, write) (write or call)('HSET', P .. 'jobs', job.key, cjson.encode(job)) end

local function holds(key, token) return call('HGET', P .. 'tokens', key) == token end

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
      write('ZADD', line_key(job.line, job.queue), '0', place(job))
    end
    if state ~= 'blocked' then news[job.queue] = true end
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
  if job.line then call('ZREM', line_key(job.line, job.queue), place(job)) end
  if job.cancelled then call('SREM', P .. 'cancelled:' .. job.queue, job.key) end
end

local function end_claims(keys)
  each_slice(keys, 'HDEL', P .. 'tokens')
  each_slice(keys, 'ZREM', P .. 'running')
end

local function delete(jobs)
  local keys, ids = {}, {}
  for i, job in ipairs(jobs) do keys[i], ids[i] = job.key, job.id .. '\0' .. job.key end
  for _, hash in ipairs({'jobs', 'messages', 'errors'}) do each_slice(keys, 'HDEL', P .. hash) end
  each_slice(ids, 'ZREM', P .. 'ids')
end

local function keys_with_id(id)
  local keys = call('ZRANGEBYLEX', P .. 'ids', '[' .. id .. '\0', '(' .. id .. '\1')
  for i, member in ipairs(keys) do keys[i] = key_of(member) end
  return keys
end

-- Three lists, in step with the keys: fields, errors and messages.
local function records(keys, fields)
  return {
    fields or each_slice(keys, 'HMGET', P .. 'jobs'),
    each_slice(keys, 'HMGET', P .. 'errors'),
    each_slice(keys, 'HMGET', P .. 'messages'),
  }
end

-- Claim jobs that have left their lists. While a job has a token, its saved state is ignored.
local function start_claims(keys, token, lease)
  local tokens, leases, deadline = {}, {}, at(lease)
  for i, key in ipairs(keys) do
    tokens[2 * i - 1], tokens[2 * i] = key, token
    leases[2 * i - 1], leases[2 * i] = deadline, key
  end
  each_slice(tokens, 'HSET', P .. 'tokens')
  each_slice(leases, 'ZADD', P .. 'running')
end

local function reply(value)
  for topic in pairs(news) do redis.pcall('PUBLISH', P .. 'news', topic) end
  return value
end

-- A Redis that is out of memory refuses a script only up to its first write. Beginning with this
-- one lets workers drain it.
local function allow_when_full() call('DEL', P .. 'nothing') end
