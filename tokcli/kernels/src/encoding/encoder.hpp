// Documents to ids, through a cache of words. Equal to runtime.encoder.PythonEncoder.
#pragma once

#include "encoding/new_words.hpp"

namespace tokcli {

// One for each thread. It works a tile of pieces at a time: a tight loop takes the usual words, and leaves
// a hole for each of the rest. The holes are then filled together, so that their waits for memory overlap.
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

  void encode(const Documents& documents, u64 first_number, WordCache& table) {
    ids.clear();
    ends.clear();
    dropped = space_.dropped = 0;
    block_.load(documents);
    run(before_cache_, block_);
    if (space_.dropout.is_on()) return encode_with_dropout(first_number);
    for (size_t first = 0; first < block_.pieces.size(); first += kTile) {
      if (first % (kTile << 9) == kTile << 8) space_.poll();
      const std::span<const Piece> tile(&block_.pieces[first], std::min(kTile, block_.pieces.size() - first));
      take_usual(tile, table.slots());
      find_unusual(table);
      new_words_.encode(space_, table);
      fill_holes();
    }
  }

  u64 special_tokens() const { return block_.special_tokens; }

  const std::shared_ptr<SharedCache> cache;
  Buffer<u32> ids, ends;
  u64 dropped = 0;

 private:
  static constexpr size_t kTile = 2048;

  struct Hole {
    Piece piece;
    const u32* place;  // among the usual ids
  };
  struct Filling {
    WordKey key;
    std::span<const u32> ids;  // none for a new word
    u32 new_word;
  };

  // A usual word is short, has few ids, and is at its first place in the table.
  TOKCLI_WITH_AVX2 void take_usual(std::span<const Piece> tile, SlotView<WordCache::Slot> slots) {
    u32* out = usual_.data();
    Hole* hole = holes_.data();
    for_each_keyed(tile, block_.text.data(), slots, [&](const Piece& piece, WordKey key, const WordCache::Slot& home) {
      if (home.is_usual(key)) [[likely]] {
        home.copy_usual(std::exchange(out, out + home.count));  // a fixed size needs no branch
      } else {
        *hole++ = {piece, out};
      }
    });
    usual_end_ = out;
    fillings_.resize(hole - holes_.data());
  }

  void find_unusual(const WordCache& table) {
    auto for_each_word = [&](auto visit) {
      for (size_t i = 0; i < fillings_.size(); ++i) {
        if (const Piece piece = holes_[i].piece; piece.is_text()) visit(fillings_[i], block_.view(piece));
      }
    };
    for_each_word([&](Filling& filling, std::string_view word) {
      table.prefetch_slots(filling.key = WordKey::of(bytes_of(word), static_cast<u32>(word.size())));
    });
    for_each_word([&](Filling& filling, std::string_view) { table.prefetch_record(filling.key); });
    new_words_.clear();
    for_each_word([&](Filling& filling, std::string_view word) {
      filling.ids = table.find(filling.key, word);
      if (filling.ids.empty()) filling.new_word = new_words_.add(word, filling.key);
    });
  }

  void fill_holes() {
    const u32* done = usual_.data();
    for (size_t i = 0; i < fillings_.size(); ++i) {
      const auto [piece, place] = holes_[i];
      ids.append_few(done, place - done);
      done = place;
      const Filling& filling = fillings_[i];
      if (!piece.is_text()) {
        encode_mark(piece);
        continue;
      }
      if (!filling.ids.empty()) {
        WordCache::append_found(filling.ids, ids);
        continue;
      }
      const auto row = new_words_.ids(filling.new_word);
      ids.append_few(row.data(), row.size());
      dropped += new_words_.dropped(filling.new_word);
    }
    ids.append_few(done, usual_end_ - done);
  }

  void encode_mark(Piece piece) {
    if (piece.end != Piece::kDocumentEnd) return ids.push_back(piece.token_id());
    if (ids.size() >= kNone) throw std::overflow_error("too many ids in a block");
    ends.push_back(static_cast<u32>(ids.size()));
  }

  void encode_with_dropout(u64 number) {
    auto encode = [&](std::string_view word) {
      model_->encode(bytes_of(word), bytes_of(word) + word.size(), ids, space_);
    };
    Block word_block;
    for (const Piece& piece : block_.pieces) {
      if (((&piece - block_.pieces.begin() + 1) & kPollMask) == 0) space_.poll();
      if (block_.starts_document(piece)) space_.dropout.begin_document(number + ends.size());
      piece.is_text() ? refine(after_cache_, block_.view(piece), word_block, encode) : encode_mark(piece);
    }
    dropped = space_.dropped;
  }

  Stages before_cache_, after_cache_;
  std::shared_ptr<const Model> model_;
  Block block_;
  ModelSpace space_;
  NewWords new_words_;
  std::array<u32, kTile * WordCache::kInline + Buffer<u32>::kSlack> usual_;
  const u32* usual_end_;
  std::array<Hole, kTile> holes_;
  Buffer<Filling> fillings_;  // one for each hole
};

}  // namespace tokcli
