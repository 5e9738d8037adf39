// Equal to models.bpe.Bpe.tokenize.
#pragma once

#include <array>
#include <unordered_set>

#include "model.hpp"

namespace tokcli {

struct BpeOptions {
  std::string prefix, suffix;
  bool has_unk_token, fuse_unk;
};

class Bpe : public Model {
 public:
  static constexpr u32 kContinues = 1, kEnds = 2;

  // `symbols` holds a code point, its place in the word and an id; `merges` a left, a right and a result.
  // A word among `whole_words` skips the merges.
  Bpe(const std::vector<std::array<u32, 3>>& symbols, std::span<const u32> merges,
      const std::unordered_set<u32>& hidden, const Entries& whole_words, u32 unk_id, std::vector<u32> byte_ids,
      BpeOptions options)
      : Model(unk_id, std::move(byte_ids)),
        symbols_(symbols.size() * 2),
        merges_(merges.size() / 3),
        filter_(merges.size() / 3),
        whole_words_(whole_words),
        options_(std::move(options)),
        ranks_fit_keys_(merges.size() / 3 < (1 << 23) - 1) {
    for (auto [point, place, id] : symbols) symbols_.at(point, place) = id;
    for (u32 rank = 0; rank < merges.size() / 3; ++rank) {
      const u32* merge = &merges[size_t{rank} * 3];
      if (hidden.contains(merge[2])) continue;
      merges_.at(merge[0], merge[1]) = {rank, merge[2]};
      filter_.add(merge[0], merge[1]);
    }
  }

  void encode(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const override {
    if (u32 id = space.dropout.is_on() ? kNone : whole_words_.find(word, end); id != kNone) return ids.push_back(id);
    size_t first = ids.size();
    spell(word, end, ids, space);
    size_t count = ids.size() - first;
    if (count < 2) return;
    if (count <= kMaxRescanned && ranks_fit_keys_ && !space.dropout.is_on()) {
      merge_by_rescanning(&ids[first], static_cast<u32>(count));
    } else {
      merge_by_queue(&ids[first], static_cast<u32>(count), space);
    }
    ids.set_end(std::remove(&ids[first], ids.end(), kNone));
  }

 private:
  static constexpr u32 kMaxRescanned = 128;

  struct Merge {
    u32 rank, result;
  };

  const Merge* find(u32 left, u32 right) const {
    return filter_.may_hold(left, right) ? merges_.find(left, right) : nullptr;
  }

  void spell(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const {
    bool unknown_is_due = false;
    for (const u8* at = word; at < end;) {
      Char next = decode(at, end);
      const u8* start = std::exchange(at, at + next.size);
      u32 place = (start > word ? kContinues : 0) | (at == end ? kEnds : 0);
      if (const u32* id = symbols_.find(next.point, place)) [[likely]] {
        if (std::exchange(unknown_is_due, false)) ids.push_back(unk_id_);
        ids.push_back(*id);
        continue;
      }
      std::string symbol = place & kContinues ? options_.prefix : "";
      symbol.append(view_of(start, at)).append(place & kEnds ? options_.suffix : "");
      if (fall_back(symbol, ids)) continue;
      if (!options_.has_unk_token) {
        ++space.dropped;
        continue;
      }
      u32 unk_id = require_unk_id();
      if (std::exchange(unknown_is_due, true) && !options_.fuse_unk) ids.push_back(unk_id);
    }
    if (unknown_is_due) ids.push_back(unk_id_);
  }

  // Both ways of merging leave kNone where a symbol was merged into the one before it.
  // A key is a rank above a position, so the least key is the next merge, and the search vectorises.
  void merge_by_rescanning(u32* ids, u32 count) const {
    constexpr int kNoMerge = 0x7FFFFFFF;
    int keys[kMaxRescanned];
    u32 results[kMaxRescanned];
    u8 before[kMaxRescanned + 1], after[kMaxRescanned];
    auto look_up = [&](u32 at) {
      const Merge* merge = after[at] < count ? find(ids[at], ids[after[at]]) : nullptr;
      keys[at] = merge ? static_cast<int>(merge->rank << 8 | at) : kNoMerge;
      if (merge) results[at] = merge->result;
    };
    for (u32 at = 0; at + 1 < count; ++at) merges_.prefetch_pair(ids[at], ids[at + 1]);
    for (u32 at = 0; at < count; ++at) {
      before[at] = static_cast<u8>(at - 1);
      after[at] = static_cast<u8>(at + 1);
      look_up(at);
    }
    for (;;) {
      int least = kNoMerge;
      for (u32 at = 0; at < count; ++at) least = std::min(least, keys[at]);
      if (least == kNoMerge) return;
      u32 at = least & 0xFF, gone = after[at];
      ids[at] = results[at];
      ids[gone] = kNone;
      keys[gone] = kNoMerge;
      after[at] = after[gone];
      before[after[at]] = static_cast<u8>(at);
      if (after[at] < count) merges_.prefetch_pair(ids[at], ids[after[at]]);
      if (at > 0) look_up(before[at]);
      look_up(at);
    }
  }

  void merge_by_queue(u32* ids, u32 count, ModelSpace& space) const {
    auto &queue = space.queue, &skipped = space.skipped;
    auto& links = space.links;
    queue.clear();
    skipped.clear();
    links.resize(size_t{count} + 1);
    auto merge_at = [&](u32 at) {
      return ids[at] != kNone && links[at].after < count ? find(ids[at], ids[links[at].after]) : nullptr;
    };
    auto push = [&](u64 key) {
      queue.push_back(key);
      std::ranges::push_heap(queue, std::greater{});
    };
    auto offer = [&](u32 at) {
      if (const Merge* merge = merge_at(at)) push(u64{merge->rank} << 32 | at);
    };
    for (u32 at = 0; at < count; ++at) {
      if (((at + 1) & kPollMask) == 0) space.poll();
      links[at] = {at - 1, at + 1};
      offer(at);
    }
    for (size_t step = 1; !queue.empty(); ++step) {
      if ((step & kPollMask) == 0) space.poll();
      std::ranges::pop_heap(queue, std::greater{});
      u64 key = queue.back();
      queue.pop_back();
      if (space.dropout.is_on() && space.dropout.skips()) {
        skipped.push_back(key);
        continue;
      }
      for (; !skipped.empty(); skipped.pop_back()) push(skipped.back());
      u32 at = static_cast<u32>(key);
      const Merge* merge = merge_at(at);
      if (!merge || merge->rank != key >> 32) continue;
      u32 gone = links[at].after;
      ids[at] = merge->result;
      ids[gone] = kNone;
      links[at].after = links[gone].after;
      links[links[at].after].before = at;
      if (at > 0) offer(links[at].before);
      offer(at);
    }
  }

  PairMap<u32> symbols_;
  PairMap<Merge> merges_;
  PairFilter filter_;
  Trie whole_words_;
  BpeOptions options_;
  bool ranks_fit_keys_;
};

}  // namespace tokcli
