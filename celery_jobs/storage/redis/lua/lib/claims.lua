-- Reading jobs, and starting and ending their claims.

local function holds(key, token) return call('HGET', P .. 'tokens', key) == token end

local function keys_with_id(id)
  local keys = call('ZRANGEBYLEX', P .. 'ids', '[' .. id .. '\0', '(' .. id .. '\1')
  for i, member in ipairs(keys) do keys[i] = key_of(member) end
  return keys
end

-- Three lists, in step with the keys: fields, errors and messages.
local function records(keys)
  return {
    each_slice(keys, 'HMGET', P .. 'jobs'),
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

local function end_claims(keys)
  each_slice(keys, 'HDEL', P .. 'tokens')
  each_slice(keys, 'ZREM', P .. 'running')
end
