-- Adding to history. A member of `history` is "<stored at> <previous> <id>\n<data>", where
-- `previous` is the position of the last entry before it with the same id, or -1.

-- `history` has lists of `ids`, `blocks` and `data`, and the `room` in blocks. `is_wanted` picks
-- entries by their `owners`.
local function add_history(history, is_wanted)
  local wanted, ids, blocks = {}, {}, 0
  for i, id in ipairs(history.ids) do
    if not is_wanted or is_wanted[history.owners[i]] then
      wanted[#wanted + 1], ids[#ids + 1], blocks = i, id, blocks + history.blocks[i]
    end
  end
  if blocks == 0 then return end
  local start = call('INCRBY', P .. 'history_end', blocks) - blocks
  local earlier = each_slice(ids, 'ZMSCORE', P .. 'history_ids')
  local position, stored_at, latest, entries, index = start, at(0) .. ' ', {}, {}, {}
  for n, i in ipairs(wanted) do
    local id, score = ids[n], string.format('%d', position)
    local previous = latest[id] or earlier[n] or '-1'
    entries[2 * n - 1], entries[2 * n] = score, stored_at .. previous .. ' ' .. id .. '\n' .. ARGV[history.data[i]]
    index[2 * n - 1], index[2 * n] = score, id
    latest[id], position = score, position + history.blocks[i]
  end
  each_slice(entries, 'ZADD', P .. 'history')
  each_slice(index, 'ZADD', P .. 'history_ids')
  local from, to = string.format('%d', start - history.room), string.format('(%d', position - history.room)
  call('ZREMRANGEBYSCORE', P .. 'history', from, to)
  call('ZREMRANGEBYSCORE', P .. 'history_ids', from, to)
end
