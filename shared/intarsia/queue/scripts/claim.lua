#!lua flags=allow-oom
-- Leases at most one job that had an owner before, and one new job or group, so neither kind starves.
-- ARGV: token, worker, the lease in seconds, max tries, whether to take jobs that had an owner,
-- whether to take a suspect, then the priorities to try.
-- Returns {seconds until a lease may lapse, job ...}, where a job is
-- {id, message, age in seconds, strikes, whether it is a suspect, events}.
local token, worker, lease_s, max_tries = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local takes_lapsed, takes_suspect = ARGV[5] == '1', ARGV[6] == '1'
local priorities = { unpack(ARGV, 7) }
local MAX_GROUP = 32
local FREE_STRIKES = 2
local reply = { '' }

local function count(id, name)
  return tonumber(redis.call('HGET', job_key(id), name)) or 0
end

local function is_suspect(id)
  return count(id, 'tries') >= FREE_STRIKES
end

local function fields_of(entry)
  local fields = {}
  for index = 1, #entry[2], 2 do
    fields[entry[2][index]] = entry[2][index + 1]
  end
  return fields
end

-- Release 0.2 stored some jobs under keys that end in `:needs`. Each claim moves a few to today's keys.
local function migrate(priority)
  local old_ready, old_leases = ready(priority) .. ':needs', leases(priority) .. ':needs'
  if redis.call('EXISTS', old_ready, old_leases) == 0 then return end
  for _, entry in ipairs(redis.call('XRANGE', old_ready, '-', '+', 'COUNT', 256)) do
    local fields = fields_of(entry)
    local job = job_key(fields.job or '')
    local state, own_entry = unpack(redis.pcall('HMGET', job, 'state', 'needs_entry'))
    if state == 'queued' and own_entry == entry[1] then
      local moved = redis.call('XADD', ready(priority), '*', 'job', fields.job, 'group', fields.group or '')
      redis.call('HSET', job, 'entry', moved)
      redis.call('HDEL', job, 'needs', 'needs_entry')
    end
    redis.call('XDEL', old_ready, entry[1])
  end
  if redis.call('XLEN', old_ready) == 0 then redis.call('DEL', old_ready) end
  local held = redis.call('ZPOPMIN', old_leases, 256)
  for index = 1, #held, 2 do
    local job = job_key(held[index])
    redis.call('HDEL', job, 'needs')
    if redis.call('HGET', job, 'state') ~= 'finished' then
      redis.call('ZADD', leases(priority), held[index + 1], held[index])
    end
  end
end

local function lease(id, priority)
  local job = job_key(id)
  local payload, created = unpack(redis.call('HMGET', job, 'job', 'created'))
  local age, events = now - (tonumber(created) or now), read_events(id, 0, 2 ^ 31)
  redis.call('HSET', job, 'state', 'running', 'token', token, 'worker', worker, 'priority', priority)
  redis.call('HDEL', job, 'entry')
  redis.call('ZADD', leases(priority), now + lease_s, id)
  table.insert(reply, { id, payload or '', tostring(age), count(id, 'tries'), is_suspect(id) and 1 or 0, events })
end

-- One suspect runs at a time, in the whole fleet. Its turn ends with its lease, or when it is acquitted.
local function take_turn(id)
  local turn = shard .. 'suspect'
  local other = redis.call('GET', turn)
  local is_running = other and redis.call('HEXISTS', job_key(other), 'token') == 1
    and (tonumber(redis.call('ZSCORE', leases(priority_of(other)), other)) or 0) > now
  if is_running and is_suspect(other) then return false end
  return redis.call('SET', turn, id, 'EX', 86400)
end

local function give_up(id)
  local cause = 'workers or encoders died or hung on this job ' .. count(id, 'tries') .. ' times; the last was '
    .. (redis.call('HGET', job_key(id), 'lost') or 'a worker')
  note_given_up(id, cause)
  fail(id, 'job_crashed', cause, true)
end

local function take_lapsed(priority)
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases(priority), '-inf', now, 'LIMIT', 0, 512)) do
    local job = job_key(id)
    local state = redis.pcall('HGET', job, 'state')
    if state ~= 'running' and state ~= 'queued' then
      redis.call('ZREM', leases(priority), id)
    else
      if redis.call('HDEL', job, 'token') == 1 then -- a job that was handed back has none
        redis.call('HSET', job, 'state', 'queued')
        strike(id, redis.call('HGET', job, 'worker'))
      end
      if count(id, 'tries') >= FREE_STRIKES + max_tries then
        give_up(id)
      elseif not is_suspect(id) or takes_suspect and take_turn(id) then
        lease(id, priority)
        return id
      end
    end
  end
end

local function take_ready(priority)
  local group
  for _ = 1, MAX_GROUP do
    local entry = redis.call('XRANGE', ready(priority), '-', '+', 'COUNT', 1)[1]
    local fields = entry and fields_of(entry)
    if not entry or group and fields.group ~= group then break end
    redis.call('XDEL', ready(priority), entry[1])
    local state, own_entry = unpack(redis.pcall('HMGET', job_key(fields.job or ''), 'state', 'entry'))
    if state ~= 'finished' and own_entry == entry[1] then
      lease(fields.job, priority)
      group = fields.group or ''
      if group == '' then break end
    elseif state ~= 'finished' then
      note_given_up(string.sub(fields.job or '', 1, 64), 'queue entry ' .. entry[1] .. ' names no queued job')
    end
  end
  return group
end

local function take_first(take)
  for _, priority in ipairs(priorities) do
    local taken = take(priority)
    if taken then return taken end
  end
end

migrate('live')
migrate('batch')
fail_some_overdue()
local taken_over = takes_lapsed and take_first(take_lapsed)
if not (taken_over and is_suspect(taken_over)) then take_first(take_ready) end -- a suspect comes alone
local wait = lease_s
for _, priority in ipairs(priorities) do
  local lapse = redis.call('ZRANGEBYSCORE', leases(priority), '(' .. now, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
  if lapse then wait = math.min(wait, lapse - now) end
end
reply[1] = tostring(wait)
return reply
