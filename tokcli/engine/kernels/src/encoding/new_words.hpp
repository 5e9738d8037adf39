// Words that the cache lacks. They are gathered, and then go through the steps after the cache and the model together.
#pragma once

#include "models/model.hpp"
#include "words/word_cache.hpp"

namespace tokcli {

// Gathers the words of one tile that the cache lacks, encodes them, and adds them to it.
class NewWords {
 public:
  NewWords(Stages after_cache, std::shared_ptr<const Model> model)
      : after_cache_(std::move(after_cache)), model_(std::move(model)) {}

  void clear() { words_.clear(); }
  void release() {
    block_.release();
    ids_.release();
  }

  // The word's number. One that has just been added gets the same again, as a rule.
  u32 add(std::string_view text, WordKey key) {
    u32& latest = latest_[key.hash() >> (64 - kLatestBits)];
    if (latest < words_.size() && words_[latest].text == text) return latest;
    words_.push_back({text, key, 0, 0, 0});
    return latest = static_cast<u32>(words_.size() - 1);
  }

  void encode(ModelSpace& space, WordCache& table) {
    if (!words_.size()) return;
    block_.begin_words();
    for (const Word& word : words_) block_.add_word(word.text);
    run(after_cache_, block_);
    ids_.clear();
    Word* word = words_.begin();
    for (const Piece& piece : block_.pieces) {
      if (piece.is_text()) {
        model_->begin(&block_.text[piece.begin], &block_.text[piece.end], ids_, space);
      } else if (piece.end == Piece::kDocumentEnd) {
        word->end = ids_.size();
        word++->dropped = std::exchange(space.dropped, 0);
      }
    }
    model_->finish(ids_, space);
    size_t first = 0;
    for (Word& word : words_) {
      word.first = std::exchange(first, word.end);
      word.end = std::remove(&ids_[word.first], &ids_[word.end], kNone) - ids_.begin();
      // A hit would not count what was dropped.
      if (!word.dropped && word.text.size() <= kMaxCachedSize) table.add(word.key, word.text, ids_of(word));
    }
  }

  std::span<const u32> ids(u32 number) const { return ids_of(words_[number]); }
  u64 dropped(u32 number) const { return words_[number].dropped; }

 private:
  static constexpr size_t kMaxCachedSize = 4096;
  static constexpr int kLatestBits = 10;

  struct Word {
    std::string_view text;
    WordKey key;
    size_t first, end;  // of its ids
    u64 dropped;
  };

  std::span<const u32> ids_of(const Word& word) const { return {&ids_[word.first], &ids_[word.end]}; }

  Stages after_cache_;
  std::shared_ptr<const Model> model_;
  Buffer<Word> words_;
  std::array<u32, 1 << kLatestBits> latest_{};
  Block block_;
  Buffer<u32> ids_;
};

}  // namespace tokcli
