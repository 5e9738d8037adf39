// A word cache for SentencePiece's Unigram, whose ids for a word depend on the text before it.
//
// That library adds up a whole text's scores in 32 bits, so the total so far decides how a word's own sums are rounded.
// But rounding can only change the path through a word if another path is nearly as good. So each word is kept with the
// largest total at which its best path is sure to win, and only the other words are searched again.
#pragma once

#include <mutex>
#include <optional>

#include "words/word_cache.hpp"

namespace tokcli {

// Keeps each word's best path, with the largest total at which it is sure to win.
class SurePaths {
 public:
  static constexpr std::string_view kMarker = "\xE2\x96\x81";  // It stands for a space.
  static constexpr size_t kLongest = 64;

  struct Path {
    float largest_total;
    std::span<const u32> ids;
  };

  // Threads share the table. It is made for the first long text, since most programs encode little.
  WordCache& table() const {
    const std::lock_guard locked(lock_);
    if (!table_) table_.emplace(1 << 20);
    return *table_;
  }

  // The words of a text that starts with a marker, some at a time.
  class Words {
   public:
    static constexpr size_t kWindow = 512, kMost = kWindow / kMarker.size() + 2;

    struct Word {
      std::string_view text;
      WordKey key;  // It leaves out the marker, so that more words fit in a slot.
    };

    explicit Words(std::string_view text) : text_(text) {}

    bool is_over() const { return begin_ == text_.size(); }

    // This gives the words that end in the next window, and sends for what the table has of them.
    std::span<const Word> next(const WordCache& table) {
      const u8* const window = bytes_of(text_) + searched_;
      const size_t left = text_.size() - searched_ - (kMarker.size() - 1), size = std::min(kWindow, left);
      u8 marks[kWindow];
      mark(window, size, marks);
      std::fill(marks + size, marks + kWindow, 0);
      Word* last = words_.data();
      auto take_up_to = [&](size_t end) {
        const std::string_view word(text_.data() + begin_, end - begin_), bare = word.substr(kMarker.size());
        const bool has_slack = text_.size() - end >= 16;
        *last = {word, has_slack ? WordKey::of(bytes_of(bare), static_cast<u32>(bare.size())) : WordKey::of(bare)};
        prefetch(table.lines().home(last++->key.hash()));
        begin_ = end;
      };
      for_each_top_bit(marks, marks + size, [&](const u8* at) { take_up_to(searched_ + (at - marks)); });
      if (size == left) take_up_to(text_.size());
      searched_ += size;
      for (const Word* word = words_.data(); word < last; ++word) table.prefetch_record(word->key);
      return {words_.data(), last};
    }

   private:
    TOKCLI_WITH_AVX2 static void mark(const u8* __restrict text, size_t size, u8* __restrict marks) {
      auto has = [&](size_t at, size_t byte) { return text[at + byte] == static_cast<u8>(kMarker[byte]); };
      for (size_t at = 0; at < size; ++at) marks[at] = has(at, 0) & has(at, 1) & has(at, 2) ? 0xFF : 0;
    }

    std::string_view text_;
    size_t begin_ = 0, searched_ = 1;
    std::array<Word, kMost> words_;
  };

  static std::optional<Path> find(const WordCache& table, WordKey key, std::string_view word) {
    const auto found = table.find(key, word);
    return found.empty() ? std::nullopt : std::optional(Path{std::bit_cast<float>(found[0]), found.subspan(1)});
  }

  static void add(WordCache& table, WordKey key, std::string_view word, Path path) {
    std::array<u32, kLongest + 1> record{std::bit_cast<u32>(path.largest_total)};
    std::ranges::copy(path.ids, record.begin() + 1);
    table.add(key, word, std::span(record).first(path.ids.size() + 1));
  }

 private:
  mutable ForkSafeLock lock_;
  mutable std::optional<WordCache> table_;
};

}  // namespace tokcli
