#!lua flags=allow-oom
-- Writes the final event and fences the owner. ARGV: id.
-- Returns 1, or 0 if the job had finished, or -1 if there is no such job.
local state = redis.call('HGET', job_key(ARGV[1]), 'state')
if not state then return -1 end
if state == 'finished' then return 0 end
fail(ARGV[1], 'cancelled', 'the job was cancelled')
return 1
