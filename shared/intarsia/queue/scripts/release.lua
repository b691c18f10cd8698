#!lua flags=allow-oom
-- Hands a job back.
-- ARGV: id, token, delay in seconds, whether an encoder died while it had the job's images.
local id, token, delay_s, lost_encoder = unpack(ARGV)
local job = job_key(id)
if redis.call('HGET', job, 'token') ~= token then return 0 end
if lost_encoder ~= '0' then strike(id, 'an encoder') end
redis.call('HSET', job, 'state', 'queued')
redis.call('HDEL', job, 'token')
redis.call('ZADD', leases(priority_of(id)), now + delay_s, id)
return 1
