// Packing sequences into rows by their lengths. Equal to rows.packing.best_fit.
#pragma once

#include <map>
#include <numeric>
#include <vector>

#include "encoding/rows.hpp"

namespace tokcli {

// Returns the indexes of the keys in rising order, ties as they came. `ends` gets the place at which each key ends.
inline std::vector<u32> counting_sort(std::span<const u32> keys, std::vector<u32>& ends) {
  ends.assign(keys.empty() ? 0 : size_t{std::ranges::max(keys)} + 1, 0);
  for (const u32 key : keys) ++ends[key];
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), u32{0});
  std::vector<u32> order(keys.size());
  for (u32 index = 0; index < keys.size(); ++index) order[ends[keys[index]]++] = index;
  return order;
}

inline void best_fit(std::span<const u32> lengths, u32 capacity, NewRows& out) {
  require(std::ranges::all_of(lengths, [&](u32 length) { return length <= capacity; }), "a sequence over the capacity");
  std::vector<u32> ends, row_of(lengths.size());
  const std::vector<u32> by_length = counting_sort(lengths, ends);
  std::map<u32, std::vector<u32>> rows_with;  // by the room that they have left
  u32 rows = 0;
  for (u32 length = static_cast<u32>(ends.size()); length-- > 0;) {
    for (u32 at = length ? ends[length - 1] : 0; at < ends[length];) {
      u32 space = capacity, row = rows;
      if (const auto fullest = rows_with.lower_bound(length); fullest == rows_with.end()) {
        ++rows;
      } else {
        space = fullest->first;
        row = fullest->second.back();
        fullest->second.pop_back();
        if (fullest->second.empty()) rows_with.erase(fullest);
      }
      // A row that was the fullest with room for this length stays so, as long as it has that room.
      for (; at < ends[length] && length <= space; space -= length) row_of[by_length[at++]] = row;
      rows_with[space].push_back(row);
    }
  }
  std::vector<u32> numbers(rows, kNone);
  u32 next = 0;
  for (u32& row : row_of) row = numbers[row] == kNone ? numbers[row] = next++ : numbers[row];
  const std::vector<u32> order = counting_sort(row_of, ends);
  out.ids.append(order.data(), order.size());
  out.ends.append(ends.data(), ends.size());
}

}  // namespace tokcli
