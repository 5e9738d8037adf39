// Words that the cache lacks. They are gathered, and then go through the steps after the cache and the model together.
//
// Filling the cache from the vocabulary beforehand does not pay. With Qwen's first 20,000 tokens or all of them, fresh
// English prompts gained nothing and Chinese ones 10 to 35%, or 3 to 8 ms in all, and the filling took 9 to 65 ms.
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
    ids_.clear();
    if (after_cache_.empty()) {
      for (Word& word : words_) {
        begin_word(word.text, space);
        end_word(word, space);
      }
    } else {
      block_.begin_words();
      for (const Word& word : words_) block_.add_word(word.text);
      run(after_cache_, block_);
      Word* word = words_.begin();
      for (const Piece& piece : block_.pieces) {
        if (piece.is_text()) begin_word(block_.view(piece), space);
        if (piece.end == Piece::kDocumentEnd) end_word(*word++, space);
      }
    }
    model_->finish(ids_, space);
    size_t first = 0;
    entries_.clear();
    for (Word& word : words_) {
      word.first = std::exchange(first, word.end);
      const size_t end = std::exchange(word.end, word.first);
      for (size_t at = word.first; at < end; ++at) word.end += (ids_[word.end] = ids_[at]) != kNone;
      // A hit would not count what was dropped.
      if (!word.dropped && word.text.size() <= kMaxCachedSize) entries_.push_back({word.key, word.text, ids_of(word)});
    }
    table.add(entries_);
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

  void begin_word(std::string_view text, ModelSpace& space) {
    model_->begin(bytes_of(text), bytes_of(text) + text.size(), ids_, space);
  }
  void end_word(Word& word, ModelSpace& space) const {
    word.end = ids_.size();
    word.dropped = std::exchange(space.dropped, 0);
  }

  std::span<const u32> ids_of(const Word& word) const { return {&ids_[word.first], &ids_[word.end]}; }

  Stages after_cache_;
  std::shared_ptr<const Model> model_;
  Buffer<Word> words_;
  std::array<u32, 1 << kLatestBits> latest_{};
  Buffer<WordCache::Entry> entries_;
  Block block_;
  Buffer<u32> ids_;
};

}  // namespace tokcli
