// Equal to engine.models.bpe.Bpe.tokenize.
#pragma once

#include <array>

#include "base/pair_map.hpp"
#include "models/model.hpp"

namespace tokcli {

// The settings of a BPE model that decide how a word is first spelled.
struct BpeOptions {
  std::string prefix, suffix;
  bool has_unk_token, fuse_unk;
};

// Spells a word as symbols, and merges them in the order of their ranks.
class Bpe : public Model {
 public:
  static constexpr u32 kContinues = 1, kEnds = 2;

  // `symbols` holds a code point, its place in the word and an id; `merges` a left, a right and a result.
  // `merge_table` is that of `MergeRanks`. A word among `whole_words` skips the merges.
  Bpe(const std::vector<std::array<u32, 3>>& symbols, std::span<const u32> merges, std::span<const u64> merge_table,
      const Entries& whole_words, u32 unk_id, std::vector<u32> byte_ids, BpeOptions options)
      : Model(unk_id, std::move(byte_ids)),
        symbols_(symbols.size() * 2),
        ranks_(merges, merge_table),
        whole_words_(whole_words),
        options_(std::move(options)) {
    common_symbols_.fill(kNone);
    for (auto [point, place, id] : symbols) {
      require(place <= (kContinues | kEnds), "no place in a word");
      u32& symbol = point < kCommon ? common_symbols_[point * 4 + place] : symbols_.at(point, place);
      symbol = id;
    }
  }

  void encode(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const override {
    encode_in_steps(word, end, ids, space);
  }

  const MergeRanks& ranks() const { return ranks_; }

  void begin(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const override {
    if (const u32 id = whole_word(word, end, space); id != kNone) return ids.push_back(id);
    const size_t first = ids.size();
    if (!spell_common(word, end, ids)) spell(word, end, ids, NoPlaces(), space);
    begin_merging(ids, first, ids.size(), space);
  }

  // This is `begin` for a word whose symbols are in `ids` already.
  void begin_merging(Buffer<u32>& ids, size_t first, size_t end, ModelSpace& space) const {
    const size_t count = end - first;
    if (count < 2 || ranks_.is_empty()) return;
    if (count <= ShortMerges::kMaxSymbols && ranks_.none() < ShortMerges::kRankLimit && !space.dropout.is_on()) {
      space.short_merges.add(&ids[first], first, static_cast<u32>(count), ranks_);
    } else {
      merge_by_queue(&ids[first], static_cast<u32>(count), space);
    }
  }

  void finish(Buffer<u32>& ids, ModelSpace& space) const override { space.short_merges.finish(ids.data(), ranks_); }

  void tokenize(const u8* word, const u8* end, Buffer<u32>& ids, Places places, ModelSpace& space) const override {
    if (const u32 id = whole_word(word, end, space); id != kNone) {
      ids.push_back(id);
      return places.add(word, end);
    }
    spell(word, end, ids, places, space);
    const u32 count = static_cast<u32>(ids.size());
    if (count < 2 || ranks_.is_empty()) return;
    merge_by_queue(ids.data(), count, space);
    Buffer<Span>& spans = places.spans;
    size_t kept = 0;
    for (u32 at = 0; at < count; at = space.links[at].after, ++kept) {
      ids[kept] = ids[at];
      spans[kept] = {spans[at].start, std::max(spans[at].end, spans[space.links[at].after - 1].end)};
    }
    ids.resize(kept);
    spans.resize(kept);
  }

 private:
  static constexpr u32 kCommon = 0x200;  // code points, among which are all that spell bytes

  u32 whole_word(const u8* word, const u8* end, const ModelSpace& space) const {
    return space.dropout.is_on() ? kNone : whole_words_.find(word, end);
  }

  u32 symbol(u32 point, u32 place) const {
    if (point < kCommon) return common_symbols_[point * 4 + place];
    const u32* id = symbols_.find(point, place);
    return id ? *id : kNone;
  }

  // Most words have only characters of one or two bytes, in no order that a branch could foresee.
  bool spell_common(const u8* at, const u8* end, Buffer<u32>& ids) const {
    u32 *out = ids.room(end - at), place = 0, faults = 0;
    while (at < end) {
      if (*at >= 0xE0) {  // SentencePiece's marker is such a character.
        const Char wide = decode(at, end);
        at += wide.size;
        faults |= (*out++ = symbol(wide.point, std::exchange(place, kContinues) | (at >= end) * kEnds)) == kNone;
        continue;
      }
      const u32 lead = at[0], is_wide = lead >> 7, second = at[at + 1 < end];
      faults |= is_wide & ((lead - 0xC2 >= kCommon / 64 - 2) | !is_continuation(second));
      const u32 point = (lead ^ ((lead ^ (lead << 6 | (second & 0x3F))) & -is_wide)) % kCommon;
      at += 1 + is_wide;
      faults |= (*out++ = common_symbols_[point * 4 + (place | (at >= end) * kEnds)]) == kNone;
      place = kContinues;
    }
    if (!faults) ids.set_end(out);
    return !faults;
  }

  void spell(const u8* word, const u8* end, Buffer<u32>& ids, auto places, ModelSpace& space) const {
    // An unknown token is held back until a known character comes. As in HF, fallback bytes overtake it.
    const u8 *unknown = nullptr, *unknown_end = nullptr;
    auto write_unknown = [&] {
      if (!unknown) return;
      ids.push_back(unk_id_);
      places.add(std::exchange(unknown, nullptr), unknown_end);
    };
    for (const u8* at = word; at < end;) {
      Char next = decode(at, end);
      const u8* start = std::exchange(at, at + next.size);
      u32 place = (start > word ? kContinues : 0) | (at == end ? kEnds : 0);
      if (const u32 id = symbol(next.point, place); id != kNone) [[likely]] {
        write_unknown();
        ids.push_back(id);
        places.add(start, at);
        continue;
      }
      std::string spelling = place & kContinues ? options_.prefix : "";
      spelling.append(view_of(start, at)).append(place & kEnds ? options_.suffix : "");
      if (fall_back(spelling, ids)) {
        places.add(start, at, spelling.size());
      } else if (!options_.has_unk_token) {
        ++space.dropped;
      } else {
        require_unk_id();
        if (!options_.fuse_unk) write_unknown();
        if (!unknown) unknown = start;
        unknown_end = at;
      }
    }
    write_unknown();
  }

  // It leaves kNone where a symbol was merged into the one before it.
  void merge_by_queue(u32* ids, u32 count, ModelSpace& space) const {
    auto &queue = space.queue, &skipped = space.skipped;
    auto& links = space.links;
    queue.clear();
    skipped.clear();
    links.resize(size_t{count} + 1);
    auto rank_at = [&](u32 at) {
      return links[at].after < count ? ranks_.find(ids[at], ids[links[at].after]) : ranks_.none();
    };
    auto push = [&](u64 key) {
      queue.push_back(key);
      std::ranges::push_heap(queue, std::greater{});
    };
    auto offer = [&](u32 at) {
      if (const u32 rank = rank_at(at); rank != ranks_.none()) push(u64{rank} << 32 | at);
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
      if (rank_at(at) != key >> 32) continue;
      u32 gone = links[at].after;
      ids[at] = ranks_.result(key >> 32);
      ids[gone] = kNone;
      links[at].after = links[gone].after;
      links[links[at].after].before = at;
      if (at > 0) offer(links[at].before);
      offer(at);
    }
  }

  PairMap<u32> symbols_;
  std::array<u32, kCommon * 4> common_symbols_;
  MergeRanks ranks_;
  Trie whole_words_;
  BpeOptions options_;
};

}  // namespace tokcli
