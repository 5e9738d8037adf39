// Documents to ids, through a cache of words. Equal to engine.encoder.PythonEncoder.
#pragma once

#include "encoding/late_merges.hpp"
#include "encoding/new_words.hpp"

namespace tokcli {

// One for each thread. It works a tile of pieces at a time: a tight loop takes the usual words, and leaves
// a hole for each of the rest. The holes are then filled together, so that their waits for memory overlap.
//
// The ids are copied to the caller from here. All copies of text and ids together take 4% of the time on prose and 10%
// on code, their first reading included, so a buffer of the caller's would gain little.
class Encoder {
 public:
  Encoder(Stages before_cache, Stages after_cache, std::shared_ptr<const Model> model,
          std::shared_ptr<SharedCache> cache, Poll poll)
      : cache(std::move(cache)),
        before_cache_(std::move(before_cache)),
        after_cache_(after_cache),
        model_(model),
        new_words_(after_cache, model) {
    space_.poll = std::move(poll);
  }

  void set_dropout(u64 threshold, u64 seed) { space_.dropout.configure(threshold, seed); }

  // The stages before the cache have to include EndChunks.
  void set_late_merges(std::shared_ptr<const Bpe> model) { late_.emplace(std::move(model), space_.poll); }

  void encode(const Documents& documents, u64 first_number, WordCache& table) {
    ids.clear();
    ends.clear();
    dropped = space_.dropped = 0;
    space_.short_merges.clear();
    pieces_since_poll_ = 0;
    high_water_.note(documents.data.size());
    block_.load(documents);
    if (!space_.dropout.is_on()) {
      if (late_) late_->clear();
      run(before_cache_, block_, [&](std::span<const Piece> pieces) { encode_cached(pieces, table); });
      if (late_) late_->apply(ids, ends);
      return;
    }
    is_at_document_start_ = !documents.resumes;
    run(before_cache_, block_, [&](std::span<const Piece> pieces) { encode_with_dropout(pieces, first_number); });
    dropped = space_.dropped;
  }

  // The caller has taken the results of a block.
  void finish_block() {
    if (!high_water_.is_due()) return;
    ids.release();
    ends.release();
    block_.release();
    word_block_.release();
    new_words_.release();
    space_.release();
    if (late_) late_->release();
    return_freed_memory();
  }

  u64 special_tokens() const { return block_.special_tokens; }

  const std::shared_ptr<SharedCache> cache;
  Buffer<u32> ids, ends;
  u64 dropped = 0;

 private:
  static constexpr size_t kTile = 2048;
  // A longer word is encoded where it lies, since NewWords would copy its text and its ids.
  static constexpr size_t kLongestGathered = 1 << 16;

  // So many ids of a short word are taken from the store at once.
  static constexpr size_t kMostUsual = 2 * WordCache::kStoredStep;

  struct Hole {
    Piece piece;
    const u32* place;  // among the usual ids
  };
  struct Filling {
    WordKey key;
    std::span<const u32> ids;  // none for a new word
    u32 new_word;
  };

  void encode_cached(std::span<const Piece> pieces, WordCache& table) {
    for (size_t first = 0; first < pieces.size(); first += kTile) {
      const auto tile = pieces.subspan(first, std::min(kTile, pieces.size() - first));
      poll_after(tile.size());
      take_usual(tile, table);
      find_unusual(table);
      new_words_.encode(space_, table);
      fill_holes();
    }
  }

  // A poll waits for the interpreter lock, so a block of the usual size has none.
  void poll_after(size_t pieces) {
    pieces_since_poll_ += pieces;
    if (pieces_since_poll_ < 4 * kPollMask) return;
    pieces_since_poll_ = 0;
    space_.poll();
  }

  // A usual word is short, and is in its first line of the table.
  TOKCLI_WITH_AVX2 void take_usual(std::span<const Piece> tile, const WordCache& table) {
    constexpr size_t kStep = WordCache::kStoredStep;
    u32* out = usual_.data();
    Hole* hole = holes_.data();
    for_each_keyed(tile, block_.text.data(), table.lines(), [&](const Piece& piece, WordKey key, const auto& line) {
      const WordCache::Slot& slot = line.likeliest(key);
      if (const u64 count = slot.count_for(key); count - 1 < WordCache::kInline) [[likely]] {
        slot.copy_usual(std::exchange(out, out + count));  // a fixed size needs no branch
      } else if (count == WordCache::kStored && table.stored_ids(slot).size() <= kMostUsual) {
        const auto stored = table.stored_ids(slot);
        for (const size_t at : {size_t{0}, (stored.size() - 1) / kStep * kStep}) {
          std::memcpy(out + at, stored.data() + at, kStep * sizeof(u32));
        }
        out += stored.size();
      } else {
        *hole++ = {piece, out};
      }
    });
    usual_end_ = out;
    fillings_.resize(hole - holes_.data());
  }

  // Marks look like very long pieces, so this leaves them out too.
  static bool is_gathered(Piece piece) { return piece.size() <= kLongestGathered; }

  // Short words are nearly all new here, and long ones seldom are. Apart, each kind's branches can be predicted.
  __attribute__((noinline)) void find_unusual(const WordCache& table) {
    std::array<u16, kTile> short_holes, long_holes;
    size_t shorts = 0, longs = 0;
    for (u16 i = 0; i < fillings_.size(); ++i) {
      const Piece piece = holes_[i].piece;
      short_holes[shorts] = long_holes[longs] = i;
      shorts += piece.size() <= WordKey::kMaxInline;
      longs += (piece.size() > WordKey::kMaxInline) & is_gathered(piece);
    }
    auto for_each = [&](const auto& some, size_t count, auto visit) {
      for (const u16 i : std::span(some.data(), count)) visit(fillings_[i], block_.view(holes_[i].piece));
    };
    auto take_key = [&](Filling& filling, std::string_view word) {
      table.prefetch_lines(filling.key = WordKey::of(bytes_of(word), static_cast<u32>(word.size())));
    };
    auto find = [&](Filling& filling, std::string_view word) {
      filling.ids = table.find(filling.key, word);
      if (filling.ids.empty()) {
        filling.new_word = new_words_.add(word, filling.key);
      } else if (!table.is_in_store(filling.ids)) {
        // Another thread may be writing the next slot, which `append_few` would read. The key's room is free now.
        filling.ids = {static_cast<u32*>(std::memcpy(&filling.key, filling.ids.data(), sizeof filling.key)),
                       filling.ids.size()};
      }
    };
    new_words_.clear();
    for_each(long_holes, longs, take_key);
    for_each(short_holes, shorts, take_key);
    for_each(long_holes, longs, [&](Filling& filling, std::string_view) { table.prefetch_record(filling.key); });
    for_each(short_holes, shorts, find);
    for_each(long_holes, longs, find);
  }

  __attribute__((noinline)) void fill_holes() {
    const u32* done = usual_.data();
    for (size_t i = 0; i < fillings_.size(); ++i) {
      const auto [piece, place] = holes_[i];
      ids.append_few<64>(done, place - done);
      done = place;
      Filling& filling = fillings_[i];
      if (!is_gathered(piece)) {
        encode_alone(piece);
        dropped += std::exchange(space_.dropped, 0);
        continue;
      }
      if (filling.ids.empty()) {
        filling.ids = new_words_.ids(filling.new_word);
        dropped += new_words_.dropped(filling.new_word);
      }
      ids.append_few(filling.ids.data(), filling.ids.size());
    }
    ids.append_few<64>(done, usual_end_ - done);
  }

  void encode_alone(Piece piece) {
    if (!piece.is_text()) return encode_mark(piece);
    refine(after_cache_, block_.view(piece), word_block_,
           [&](std::string_view word) { model_->encode(bytes_of(word), bytes_of(word) + word.size(), ids, space_); });
  }

  void encode_mark(Piece piece) {
    if (piece.end == Piece::kChunkEnd) return late_.value().end_chunk(ids.size());
    if (piece.end != Piece::kDocumentEnd) return ids.push_back(piece.token_id());
    if (ids.size() >= kNone) throw std::overflow_error("too many ids in a block");
    ends.push_back(static_cast<u32>(ids.size()));
  }

  void encode_with_dropout(std::span<const Piece> pieces, u64 first_number) {
    for (const Piece piece : pieces) {
      poll_after(4);  // Without the cache, a word takes several times as long.
      if (is_at_document_start_) space_.dropout.begin_document(first_number + ends.size());
      is_at_document_start_ = piece.end == Piece::kDocumentEnd;
      encode_alone(piece);
    }
  }

  Stages before_cache_, after_cache_;
  std::shared_ptr<const Model> model_;
  Block block_, word_block_;
  HighWater high_water_;
  size_t pieces_since_poll_ = 0;
  bool is_at_document_start_ = false;
  ModelSpace space_;
  NewWords new_words_;
  std::optional<LateMerges> late_;
  std::array<u32, kTile * kMostUsual + Buffer<u32>::kSlack> usual_;
  const u32* usual_end_;
  std::array<Hole, kTile> holes_;
  Buffer<Filling> fillings_;  // one for each hole
};

}  // namespace tokcli
