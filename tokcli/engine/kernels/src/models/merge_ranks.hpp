// The rank of the merge of two ids, found with no branch: whether a pair has one cannot be predicted.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/slots.hpp"

namespace tokcli {

// A cuckoo table: a pair is at its place in one of two halves. A pair's hash is one to one, and its top bits are the
// place, so an entry has to keep only the others; the rank takes the room that this leaves.
class MergeRanks {
 public:
  // `merges` holds a left, a right and a result for each rank. Of equal pairs, the last counts.
  template <std::predicate<u32> Wanted>
  MergeRanks(std::span<const u32> merges, Wanted is_wanted) {
    const size_t count = merges.size() / 3;
    require(count < size_t{1} << 28, "too many merges");
    for (size_t rank = 0; rank < count; ++rank) results_.push_back(merges[rank * 3 + 2]);
    const int least_bits = std::bit_width(count + count / 4 + 16);
    for (int attempt = 0;; ++attempt) {
      start(least_bits + attempt / 3);
      if (fill(merges, is_wanted)) return;
    }
  }

  // `table` is what `write_table` gave for the same merges. It is not copied, and has to outlive this.
  MergeRanks(std::span<const u32> merges, std::span<const u64> table) : results_(merges.size() / 3) {
    require(table.size() > 3 && table[0] < 32 && table.size() == 3 + (size_t{2} << table[0]), "not a table of merges");
    bits_ = static_cast<int>(table[0]);
    none_ = static_cast<u32>((u64{1} << bits_) - 1);
    factors_ = {table[1], table[2]};
    entries_ = table.subspan(3);
    for (size_t rank = 0; rank < results_.size(); ++rank) results_[rank] = merges[rank * 3 + 2];
    u32 ranks = 0;  // One more than the highest. It wraps to 0 for a free entry.
    for (const u64 entry : entries_) ranks = std::max(ranks, static_cast<u32>(entry + 1) & none_);
    require(bits_ >= 4 && ranks <= results_.size(), "a table for other merges");
  }

  size_t table_size() const { return 3 + entries_.size(); }
  void write_table(u64* out) const {
    const std::array<u64, 3> header{static_cast<u64>(bits_), factors_[0], factors_[1]};
    std::ranges::copy(entries_, std::ranges::copy(header, out).out);
  }

  // Greater than every rank.
  u32 none() const { return none_; }

  bool is_empty() const { return results_.empty(); }
  u32 result(size_t rank) const { return results_[rank]; }
  std::span<const u32> results() const { return results_; }

  // A pair's hashes for the two halves.
  using Hashes = std::array<u64, 2>;

  // Inner loops take this copy, which stays in registers.
  struct Finder {
    const u64* entries;
    Hashes factors;
    int bits;
    u64 none;

    Hashes hashes(u32 left, u32 right) const {
      const u64 pair = u64{left} << 32 | right;
      return {pair * factors[0], pair * factors[1]};
    }
    const u64& entry(size_t half, Hashes pair) const { return entries[(pair[half] >> (64 - bits)) * 2 + half]; }
    void send_for(Hashes pair) const {
      for (size_t half = 0; half < 2; ++half) prefetch(&entry(half, pair));
    }
    // The difference is the rank if the entry is the pair's, and else more than any.
    u32 find(Hashes pair) const {
      auto difference = [&](size_t half) { return entry(half, pair) ^ pair[half] << bits; };
      return static_cast<u32>(std::min({difference(0), difference(1), none}));
    }
  };

  Finder finder() const { return {entries_.data(), factors_, bits_, none_}; }
  u32 find(u32 left, u32 right) const { return finder().find(finder().hashes(left, right)); }

 private:
  void start(int bits) {
    bits_ = bits;
    none_ = static_cast<u32>((u64{1} << bits) - 1);
    for (u64& factor : factors_) factor = (seed_ = scramble(seed_ + kGoldenRatio)) | 1;
    own_entries_.emplace(size_t{2} << bits);
    std::ranges::fill(*own_entries_, none_);
    entries_ = {own_entries_->begin(), own_entries_->end()};
  }

  u64& place(size_t half, u64 pair) const {
    return own_entries_->begin()[(pair * factors_[half] >> (64 - bits_)) * 2 + half];
  }
  u64 check(size_t half, u64 pair) const { return pair * factors_[half] << bits_; }

  template <class Wanted>
  bool fill(std::span<const u32> merges, Wanted is_wanted) {
    constexpr size_t kAhead = 16, kMaxMoves = 200;
    auto pair_of = [&](size_t rank) { return u64{merges[rank * 3]} << 32 | merges[rank * 3 + 1]; };
    for (size_t next = merges.size() / 3; next--;) {
      for (size_t half = 0; half < 2 && next >= kAhead; ++half) prefetch(&place(half, pair_of(next - kAhead)));
      if (!is_wanted(merges[next * 3 + 2]) || find(merges[next * 3], merges[next * 3 + 1]) != none_) continue;
      for (size_t rank = next, move = place(0, pair_of(rank)) != none_; rank != none_; ++move) {
        if (move == kMaxMoves) return false;
        const u64 pair = pair_of(rank);
        rank = std::exchange(place(move % 2, pair), check(move % 2, pair) | rank) & none_;
      }
    }
    return true;
  }

  std::optional<Slots<u64>> own_entries_;
  std::span<const u64> entries_;
  std::vector<u32> results_;
  std::array<u64, 2> factors_;
  u64 seed_ = 0;
  int bits_;
  u32 none_;
};

}  // namespace tokcli
