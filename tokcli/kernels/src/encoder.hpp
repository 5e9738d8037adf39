// Documents to ids, through a cache of words. Equal to kernels.encoder.PythonEncoder.
#pragma once

#include "model.hpp"
#include "word_table.hpp"

namespace tokcli {

// One for each thread: a shared cache would cost more in locking than it saves.
class Encoder {
 public:
  Encoder(Stages front, Stages back, std::shared_ptr<const Model> model, Poll poll)
      : front_(std::move(front)), back_(std::move(back)), model_(std::move(model)) {
    space_.poll = std::move(poll);
  }

  void set_dropout(u64 threshold, u64 seed) { space_.dropout.configure(threshold, seed); }

  void encode(const Documents& documents, u64 first_number) {
    ids.clear();
    ends.clear();
    space_.dropped = 0;
    block_.load(documents);
    run(front_, block_);
    if (space_.dropout.is_on()) return encode_with_dropout(first_number);
    // A large input takes the whole table early: growing it later would cost time, and both sizes at once.
    if ((bytes_seen_ += documents.data.size()) > kLargeInput) cache_.reserve(kMaxWords);
    u32* out = ids.end();
    auto make_room = [&] {
      ids.set_end(out);
      out = ids.room(kBatchRoom);
    };
    cache_.for_each_keyed(block_, make_room, [&](Piece piece, WordKey key, u64 hash) {
      if (!piece.is_text()) {
        if (piece.end == Piece::kToken) *out++ = piece.begin;
        if (piece.end == Piece::kDocumentEnd) end_document(out);
        return;
      }
      auto* slot = cache_.probe(key, hash, &block_.text[piece.begin], piece.size());
      if (slot->key.high && slot->value.count <= kInline) [[likely]] {
        std::memcpy(out, &slot->value, sizeof slot->value);  // a fixed size needs no branch
        out += slot->value.count;
        return;
      }
      ids.set_end(out);
      if (slot->key.high) {
        ids.append(&long_values_[slot->value.ids[0]], slot->value.count);
      } else {
        encode_and_remember(piece, key, slot);
      }
      out = ids.room(kBatchRoom);
    });
    ids.set_end(out);
  }

  u64 special_tokens() const { return block_.special_tokens; }
  u64 dropped() const { return space_.dropped; }

  Buffer<u32> ids, ends;

 private:
  static constexpr u32 kInline = 3;
  // These keep a thread's cache under 48 MB.
  static constexpr size_t kMaxWords = (1 << 19) - 1, kMaxLongBytes = 8 << 20, kMaxWordSize = 4096;

  static constexpr u64 kLargeInput = 16 << 20;

  struct Value {
    u32 ids[kInline];  // or first the offset in `long_values_`
    u32 count;
  };
  using Cache = WordTable<Value>;
  static constexpr size_t kBatchRoom = Cache::kBatch * kInline;

  void end_document(const u32* end) {
    if (static_cast<size_t>(end - ids.begin()) >= kNone) throw std::overflow_error("too many ids in a block");
    ends.push_back(static_cast<u32>(end - ids.begin()));
  }

  void encode_word(Piece piece) {
    if ((++encoded_words_ & (kPollMask >> 2)) == 0) space_.poll();
    refine(back_, block_.view(piece), word_block_,
           [&](std::string_view word) { model_->encode(bytes_of(word), bytes_of(word) + word.size(), ids, space_); });
  }

  void encode_and_remember(Piece piece, WordKey key, Cache::Slot* slot) {
    const size_t first = ids.size();
    const u64 dropped = space_.dropped;
    encode_word(piece);
    if (space_.dropped != dropped || piece.size() > kMaxWordSize) return;  // a hit would not count the loss
    Value value{{}, static_cast<u32>(ids.size() - first)};
    if (value.count <= kInline) {
      std::copy(&ids[first], ids.end(), value.ids);
    } else {
      value.ids[0] = static_cast<u32>(long_values_.size());
      long_values_.append(&ids[first], value.count);
    }
    cache_.insert(slot, key, &block_.text[piece.begin], piece.size(), value);
    if (cache_.size() >= kMaxWords || std::max(cache_.long_word_bytes(), long_values_.size() * 4) > kMaxLongBytes) {
      cache_.clear();
      long_values_.clear();
    }
  }

  void encode_with_dropout(u64 number) {
    for (const Piece& piece : block_.pieces) {
      if (block_.starts_document(piece)) space_.dropout.begin_document(number + ends.size());
      if (piece.is_text()) encode_word(piece);
      if (piece.end == Piece::kToken) ids.push_back(piece.begin);
      if (piece.end == Piece::kDocumentEnd) end_document(ids.end());
    }
  }

  Stages front_, back_;
  std::shared_ptr<const Model> model_;
  Block block_, word_block_;
  ModelSpace space_;
  Cache cache_;
  Buffer<u32> long_values_;
  size_t encoded_words_ = 0;
  u64 bytes_seen_ = 0;
};

}  // namespace tokcli
