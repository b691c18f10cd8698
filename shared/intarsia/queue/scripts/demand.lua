#!lua flags=allow-oom
-- Whether anything needs the model. No ARGV.
-- Returns {unfinished jobs and callers that ask for it, a text that changes with each new job,
-- 1 if it was dismissed since the last call}.
fail_some_overdue()
local count, latest = redis.call('EXISTS', shard .. 'asked-for'), {}
for _, priority in ipairs({ 'live', 'batch' }) do
  count = count + redis.call('ZCARD', shard .. 'open:' .. priority)
  local info = redis.call('EXISTS', ready(priority)) == 1 and redis.call('XINFO', 'STREAM', ready(priority)) or {}
  for index = 1, #info, 2 do
    if info[index] == 'last-generated-id' then table.insert(latest, info[index + 1]) end
  end
end
return { count, table.concat(latest, ' '), redis.call('DEL', shard .. 'dismissed') }
