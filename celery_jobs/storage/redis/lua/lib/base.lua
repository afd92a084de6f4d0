-- Put in front of every script. The script's `uses` line names the other files of this folder
-- that come before it: Lua makes each function anew on every run, so unused ones cost time.
--
-- KEYS[1] is the prefix of all keys. Its hash tag keeps them in one slot of a Redis Cluster.
-- ARGV[1] is the request as JSON; a message or value in it is the number of a later ARGV.
--
-- jobs, messages, errors   hashes by job key; jobs holds the other fields as JSON
-- tokens, running          a running job's token, and its lease's end
-- ready:Q, scheduled:Q,    sorted by "place": the priority, reversed, and then the key
--   blocked:Q, line:W:Q      (line:W:Q is wait queue W of queue Q)
-- wait_queues              "W:Q" for each wait queue that may hold blocked jobs
-- due:Q                    places by the time at which they become ready
-- failed, prunable, group:G   sorted by the time of failure and then the key
-- prunable_usage           the count and bytes of the prunable failures, once they have been counted
-- ids                      "id NUL key"
-- state:K, with_state      the named values of job K, and the keys of the jobs that have any
-- history, history_ids     ended jobs by position, and each id with its latest position
-- history_end              the position of the next entry
-- last_key                 the latest job key, less 10^12
-- value:N, board:T         a value or set, and the stream of a topic's messages
-- news                     the channel of notifications
--
-- In a job's JSON, `line` is its wait queue and `ties` its locks. An empty field is left out, so a
-- missing `rank` is 0. A job from a schema 1 sender may have its batch only in `ties`.
--
-- Numbers that need over 14 digits travel as text: Lua would round them.

local P = KEYS[1]
local request = cjson.decode(ARGV[1])
local call = redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
-- The queues and topics whose watchers `reply` notifies.
local notify = {}

-- The time after `delay` seconds, as text.
local function at(delay)
  if delay == 0 then return clock[1] .. '.' .. string.sub('00000' .. clock[2], -6) end
  return string.format('%.6f', now + delay)
end

local function key_of(member) return string.sub(member, -13) end

-- Lua can pass only a few thousand arguments to one call.
local function each_slice(items, command, key)
  if #items == 0 then return {} end
  if #items <= 2000 then return call(command, key, unpack(items)) end
  local replies = {}
  for first = 1, #items, 2000 do
    local reply = call(command, key, unpack(items, first, math.min(first + 1999, #items)))
    if type(reply) == 'table' then
      for i = 1, #reply do replies[first + i - 1] = reply[i] end
    end
  end
  return replies
end

local function load(key)
  local text = call('HGET', P .. 'jobs', key)
  return text and cjson.decode(text)
end

local function reply(value)
  for topic in pairs(notify) do redis.pcall('PUBLISH', P .. 'news', topic) end
  return value
end

-- A Redis that is out of memory refuses a script only up to its first write. Beginning with this
-- one lets workers drain it.
local function allow_when_full() call('DEL', P .. 'nothing') end
