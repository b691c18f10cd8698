-- Every change to files and batches. ARGV[1] names the operation. Times are Unix seconds.
--
-- KEYS[1] is a prefix with a hash tag, so all these keys share one slot:
--   file:<id>   hash: version, filename, purpose, created_at, expires_at, bytes, chunks, and chunks 0, 1, ...
--               `expires_at` is absent until the file is whole, and 0 once it is deleted.
--               While `pins` batches read it, it is kept regardless, up to `pinned_until`.
--   files       sorted set: each file's id, by when its key expires
--   sizes       hash: each file's bytes, and their `total`
--   batch:<id>  hash: version, status, counts, and a `<status>_at` for each status it has had
--   done:<id>   bitmap: the lines that have a result
--   batches     sorted set: each batch's id, by when its key expires
--   unfinished  the same, for the batches that a gateway must drive
--   lease:<id>  the token of the gateway that drives a batch
-- A repeated call changes nothing more, since a reply can be lost and a lease can overlap with its successor.

local prefix = KEYS[1]
local now = tonumber(redis.call('TIME')[1])
local files, sizes = prefix .. 'files', prefix .. 'sizes'
local batches, unfinished = prefix .. 'batches', prefix .. 'unfinished'

local function number(key, field)
  return tonumber(redis.call('HGET', key, field)) or 0
end

local function outlive(key, time)
  if redis.call('EXPIRETIME', key) < time then redis.call('EXPIREAT', key, time) end
end

local function index(set, id, time)
  redis.call('ZADD', set, time, id)
  outlive(set, time)
end

local function count_bytes(id, bytes)
  redis.call('HINCRBY', sizes, id, bytes)
  redis.call('HINCRBY', sizes, 'total', bytes)
end

local function keep_file(id, time)
  redis.call('EXPIREAT', prefix .. 'file:' .. id, time)
  index(files, id, time)
  outlive(sizes, time)
end

-- Gives a file's key the life that its expiry and its pins call for.
local function settle_file(id)
  local key = prefix .. 'file:' .. id
  local pinned_until = number(key, 'pins') > 0 and number(key, 'pinned_until') or 0
  keep_file(id, math.max(number(key, 'expires_at'), pinned_until))
end

local function forget_expired()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', files, '-inf', now)) do
    local bytes = number(sizes, id)
    if bytes > 0 then redis.call('HINCRBY', sizes, 'total', -bytes) end
    redis.call('HDEL', sizes, id)
  end
  for _, set in ipairs({ files, batches, unfinished }) do redis.call('ZREMRANGEBYSCORE', set, '-inf', now) end
end

local function is_running(status)
  return status == 'validating' or status == 'in_progress' or status == 'cancelling'
end

local operations = {}

-- Returns {} or, if there is no room, {bytes stored, files stored}.
function operations.begin_file(id, bytes, max_bytes, max_files, seconds, ...)
  forget_expired()
  if redis.call('ZSCORE', files, id) then return {} end
  local stored, count = number(sizes, 'total'), redis.call('ZCARD', files)
  if stored + bytes > tonumber(max_bytes) or count >= tonumber(max_files) then return { stored, count } end
  redis.call('HSET', prefix .. 'file:' .. id, 'bytes', bytes, 'created_at', now, ...)
  count_bytes(id, bytes)
  keep_file(id, now + seconds)
  return {}
end

function operations.write_chunk(id, position, data)
  local key = prefix .. 'file:' .. id
  if redis.call('EXISTS', key) == 0 then return 0 end
  redis.call('HSET', key, position, data, 'chunks', position + 1)
  return 1
end

function operations.finish_file(id, seconds)
  local key = prefix .. 'file:' .. id
  if redis.call('EXISTS', key) == 0 then return 0 end
  redis.call('HSET', key, 'expires_at', number(key, 'created_at') + seconds)
  settle_file(id)
  return 1
end

function operations.delete_file(id)
  local key = prefix .. 'file:' .. id
  if redis.call('EXISTS', key) == 0 then return 0 end
  redis.call('HSET', key, 'expires_at', 0)
  settle_file(id)
  forget_expired()
  return 1
end

-- Returns 'created', or why not. A batch that no gateway ends is dropped `keep_seconds` after its window.
function operations.create_batch(id, file_id, window_seconds, keep_seconds, max_bytes, max_files, max_batches, ...)
  local key, input = prefix .. 'batch:' .. id, prefix .. 'file:' .. file_id
  if redis.call('EXISTS', key) == 1 then return 'created' end
  forget_expired()
  if number(input, 'expires_at') <= now then return 'no_file' end
  if redis.call('ZCARD', unfinished) >= tonumber(max_batches) then return 'too_many' end
  if number(sizes, 'total') > tonumber(max_bytes) or redis.call('ZCARD', files) > tonumber(max_files) then
    return 'full'
  end
  local kept_until = now + window_seconds + keep_seconds
  redis.call('HSET', key, 'status', 'validating', 'input_file_id', file_id, 'created_at', now,
    'expires_at', now + window_seconds, 'keep_seconds', keep_seconds, 'kept_until', kept_until, ...)
  redis.call('EXPIREAT', key, kept_until)
  index(batches, id, kept_until)
  index(unfinished, id, kept_until)
  redis.call('HINCRBY', input, 'pins', 1)
  redis.call('HSET', input, 'pinned_until', math.max(kept_until, number(input, 'pinned_until')))
  settle_file(file_id)
  return 'created'
end

-- Takes or renews the lease. Returns the batch's status, or nothing if the lease is another's.
function operations.lease_batch(id, token, milliseconds)
  local lease, status = prefix .. 'lease:' .. id, redis.call('HGET', prefix .. 'batch:' .. id, 'status')
  if not status then redis.call('ZREM', unfinished, id) end
  if not is_running(status) or (redis.call('GET', lease) or token) ~= token then return false end
  redis.call('SET', lease, token, 'PX', milliseconds)
  return status
end

function operations.release_batch(id, token)
  local lease = prefix .. 'lease:' .. id
  if redis.call('GET', lease) == token then redis.call('DEL', lease) end
end

function operations.start_batch(id, total)
  local key = prefix .. 'batch:' .. id
  if redis.call('HGET', key, 'status') ~= 'validating' then return end
  redis.call('HSET', key, 'status', 'in_progress', 'in_progress_at', now, 'total', total)
end

function operations.cancel_batch(id)
  local key = prefix .. 'batch:' .. id
  local status = redis.call('HGET', key, 'status')
  if status == 'validating' or status == 'in_progress' then
    redis.call('HSET', key, 'status', 'cancelling', 'cancelling_at', now)
  end
end

-- Appends a line's one result to the 'output' or the 'error' file. Returns 0 if output has no room.
function operations.record_line(id, position, kind, text, max_bytes, input_tokens, cached_tokens, output_tokens)
  local key, done = prefix .. 'batch:' .. id, prefix .. 'done:' .. id
  if not is_running(redis.call('HGET', key, 'status')) or redis.call('GETBIT', done, position) == 1 then return 1 end
  if kind == 'output' and number(sizes, 'total') + #text > tonumber(max_bytes) then return 0 end
  local file_id, kept_until = redis.call('HGET', key, kind .. '_file_id'), number(key, 'kept_until')
  local file = prefix .. 'file:' .. file_id
  local chunks = redis.call('HINCRBY', key, kind == 'output' and 'completed' or 'failed', 1)
  redis.call('HSET', file, chunks - 1, text, 'chunks', chunks)
  redis.call('HINCRBY', file, 'bytes', #text)
  count_bytes(file_id, #text)
  if chunks == 1 then keep_file(file_id, kept_until) end
  redis.call('SETBIT', done, position, 1)
  outlive(done, kept_until)
  redis.call('HINCRBY', key, 'input_tokens', input_tokens)
  redis.call('HINCRBY', key, 'cached_tokens', cached_tokens)
  redis.call('HINCRBY', key, 'output_tokens', output_tokens)
  return 1
end

-- Publishes the result files and lets go of the input.
function operations.finish_batch(id, status, errors)
  local key = prefix .. 'batch:' .. id
  local before = redis.call('HGET', key, 'status')
  if not is_running(before) then return end
  if before == 'cancelling' then status = 'cancelled' end
  if status == 'completed' then redis.call('HSET', key, 'finalizing_at', now) end
  redis.call('HSET', key, 'status', status, status .. '_at', now, 'errors', errors)
  for _, kind in ipairs({ 'output', 'error' }) do
    local file_id = redis.call('HGET', key, kind .. '_file_id')
    local file = prefix .. 'file:' .. file_id
    if redis.call('EXISTS', file) == 1 then
      redis.call('HSET', file, 'version', redis.call('HGET', key, 'version'), 'purpose', 'batch_output',
        'filename', id .. '_' .. kind .. '.jsonl', 'created_at', now)
      operations.finish_file(file_id, number(key, 'output_seconds'))
    end
  end
  local input_id = redis.call('HGET', key, 'input_file_id')
  if redis.call('EXISTS', prefix .. 'file:' .. input_id) == 1 then
    redis.call('HINCRBY', prefix .. 'file:' .. input_id, 'pins', -1)
    settle_file(input_id)
  end
  local kept_until = now + number(key, 'keep_seconds')
  redis.call('EXPIREAT', key, kept_until)
  index(batches, id, kept_until)
  redis.call('ZREM', unfinished, id)
  redis.call('DEL', prefix .. 'done:' .. id, prefix .. 'lease:' .. id)
end

return operations[ARGV[1]](unpack(ARGV, 2))
