// Sorting rows of bytes by their keys. This equals engine.kernels.blocks.sort_rows.
#pragma once

#include <numeric>
#include <vector>

#include "base/buffer.hpp"

namespace tokcli {

// One row's sort key, its bytes and its tokens.
struct RowEntry {
  u64 key;
  u32 size, tokens;
};

// Rows end to end, with an entry for each.
struct RowBatch {
  std::span<const RowEntry> index;
  std::string_view data;
};

// `index` and `data` have room for all the rows. They are read in order and scattered, since reads would miss the
// cache.
inline void sort_rows(const std::vector<RowBatch>& batches, unsigned low_bit, RowEntry* index, char* data) {
  constexpr unsigned kMostBits = 16;
  constexpr size_t kFew = 24;
  size_t count = 0;
  u64 least = ~u64{0}, most = 0;
  for (const RowBatch& batch : batches) {
    u64 size = 0;
    for (const RowEntry& row : batch.index) {
      least = std::min(least, row.key >> low_bit);
      most = std::max(most, row.key >> low_bit);
      size += row.size;
    }
    require(size == batch.data.size(), "an index that does not fit its data");
    count += batch.index.size();
  }
  require(count < kNone, "too many rows");
  if (!count) return;

  // A counting sort by the leading bits leaves few rows in each bucket, or only equal ones.
  const unsigned width = std::bit_width(most - least);
  const unsigned bits = std::min({width, kMostBits, std::max(9u, static_cast<unsigned>(std::bit_width(count)))});
  const unsigned shift = width - bits;
  auto bucket_of = [&](const RowEntry& row) { return ((row.key >> low_bit) - least) >> shift; };
  std::vector<u32> firsts((size_t{1} << bits) + 1);
  std::vector<u64> offsets(shift ? 0 : firsts.size());
  for (const RowBatch& batch : batches) {
    for (const RowEntry& row : batch.index) {
      ++firsts[bucket_of(row) + 1];
      if (!shift) offsets[bucket_of(row) + 1] += row.size;
    }
  }
  std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());

  if (!shift) {
    for (const RowBatch& batch : batches) {
      const char* from = batch.data.data();
      for (const RowEntry& row : batch.index) {
        const u64 bucket = bucket_of(row);
        index[firsts[bucket]++] = row;
        std::memcpy(data + offsets[bucket], from, row.size);
        offsets[bucket] += row.size;
        from += row.size;
      }
    }
    return;
  }

  struct Placed {
    RowEntry row;
    const char* from;
  };
  Buffer<Placed> placed;
  placed.resize(count);
  for (const RowBatch& batch : batches) {
    const char* from = batch.data.data();
    for (const RowEntry& row : batch.index) {
      placed[firsts[bucket_of(row)]++] = {row, from};
      from += row.size;
    }
  }
  auto precedes = [&](const Placed& one, const Placed& other) {
    return one.row.key >> low_bit < other.row.key >> low_bit;
  };
  for (size_t bucket = 0, begin = 0; begin < count; begin = firsts[bucket++]) {
    const size_t end = firsts[bucket];
    if (end - begin > kFew) {
      std::stable_sort(&placed[begin], &placed[end], precedes);
      continue;
    }
    for (size_t at = begin + 1; at < end; ++at) {
      const Placed moved = placed[at];
      size_t to = at;
      for (; to > begin && precedes(moved, placed[to - 1]); --to) placed[to] = placed[to - 1];
      placed[to] = moved;
    }
  }
  for (size_t at = 0; at < count; ++at) {
    prefetch(placed[std::min(at + 8, count - 1)].from);
    index[at] = placed[at].row;
    std::memcpy(data, placed[at].from, placed[at].row.size);
    data += placed[at].row.size;
  }
}

}  // namespace tokcli
