-- Put in front of every script that touches jobs. It stops the script if Redis has been flushed,
-- restored to an older schema or migrated beyond this one. The 2 is SCHEMA_VERSION of schema.py.

local schema = call('MGET', P .. 'schema_version', P .. 'schema_applied')
if (tonumber(schema[1]) or math.huge) > 2 or (tonumber(schema[2]) or 0) < 2 then
  return redis.error_reply('NOSCHEMA The schema has changed')
end
