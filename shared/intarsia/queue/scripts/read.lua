#!lua flags=allow-oom
-- Reads a job's state and part of its log. It also enforces the deadline, since no worker may be alive to.
-- ARGV: id, the number of the last event seen, the most events to return.
-- Returns nil, or {state, created, deadline, tries, log length, events}.
local id = ARGV[1]
local state, created, deadline, tries =
  unpack(redis.call('HMGET', job_key(id), 'state', 'created', 'deadline', 'tries'))
if not state then return nil end
if state ~= 'finished' and now >= tonumber(deadline) then
  fail_overdue(id)
  state = 'finished'
end
return { state, created, deadline, tries, log_length(id), ARGV[3] == '0' and {} or read_events(id, ARGV[2], ARGV[3]) }
