#!lua flags=allow-oom
-- Hands a job back.
-- ARGV: id, token, delay in seconds, and the process that died while it had the job, or ''.
local id, token, delay_s, dead = unpack(ARGV)
local job = job_key(id)
if redis.call('HGET', job, 'token') ~= token then return 0 end
if dead ~= '' then strike(id, dead) end
redis.call('HSET', job, 'state', 'queued')
redis.call('HDEL', job, 'token')
redis.call('ZADD', leases(priority_of(id)), now + delay_s, id)
return 1
