// Lifts the vocabulary and the merges out of a tokenizer.json. See engine/kernels/model_tables.py.
#pragma once

#include <cmath>

#include "parsing/json.hpp"
#include "words/word_table.hpp"

namespace tokcli {

// The vocabulary, the merges and the scores of a tokenizer.json, and the rest of its text.
class ModelTables {
 public:
  // False unless the tables are ordinary and sound.
  bool read(std::string_view file) {
    JsonReader json(file);
    const u8* copied = json.at;
    bool has_model = false, has_vocab = false, has_merges = false;
    auto lift = [&](auto read_table) {
      const u8 opening = json.peek();
      rest.append(view_of(copied, json.at)).append(opening == '{' ? "{}" : "[]");
      const bool is_sound = read_table(opening);
      copied = json.at;
      return is_sound;
    };
    auto in_model = [&](std::string_view key) {
      if (key == "vocab") {
        return !std::exchange(has_vocab, true) &&
               lift([&](u8 opening) { return opening == '{' ? read_ids(json) : read_scores(json); });
      }
      if (key != "merges") return json.skip_value();
      return !std::exchange(has_merges, true) && !ids.empty() && lift([&](u8) { return read_merges(json); });
    };
    auto at_top = [&](std::string_view key) {
      return key == "model" ? !std::exchange(has_model, true) && json.object(in_model) : json.skip_value();
    };
    if (!json.object(at_top) || !json.is_over() || !has_vocab) return false;
    rest.append(view_of(copied, json.at));
    return is_utf8(texts_.begin(), texts_.end());
  }

  // Fills `merge_ids`. False if a merge needs a token that is absent.
  bool resolve_merges() {
    if (edges_.size() == 1) return true;
    WordTable table;
    table.make_room(size() + size() / 2);
    auto word_at = [&](size_t index) { return token(index); };
    table.for_each_home(size(), word_at, [&](size_t index, WordKey key, WordTable::Slot* home) {
      table.add(key, home, token(index), ids[index]);
    });
    if (table.size() < size()) return false;
    auto part_at = [&](size_t index) {
      const u32* const merge = &edges_[index / 3 * 2];
      return view_of(&parts_[merge[index % 3 == 1]], &parts_[merge[index % 3 ? 2 : 1]]);
    };
    const size_t count = edges_.size() / 2 * 3;
    table.for_each_home(count, part_at, [&](size_t index, WordKey key, WordTable::Slot* home) {
      const WordTable::Slot* slot = table.probe(key, home, part_at(index));
      if (slot->key.high) merge_ids.push_back(static_cast<u32>(slot->count));
    });
    return merge_ids.size() == count;
  }

  size_t size() const { return ends_.size() - 1; }
  std::string_view token(size_t index) const { return view_of(&texts_[ends_[index]], &texts_[ends_[index + 1]]); }

  std::string rest;                        // the file with empty tables
  std::vector<u32> ids;                    // of each token, if the vocabulary is an object
  std::vector<std::string_view> decimals;  // if it is a list
  Buffer<u32> merge_ids;

 private:
  static constexpr u32 kIdLimit = 1 << 24;

  bool end_token() {
    if (texts_.size() == ends_.back() || (texts_[ends_.back()] & 0xC0) == 0x80) return false;
    ends_.push_back(texts_.size());
    return true;
  }

  bool read_ids(JsonReader& json) {
    return json.object([&](std::string_view token) {
      texts_.append(bytes_of(token), token.size());
      const std::string_view number = json.number();
      u32 id = kIdLimit;
      const char* const end = std::from_chars(number.data(), number.data() + number.size(), id).ptr;
      ids.push_back(id);
      return end == number.data() + number.size() && id < kIdLimit && end_token();
    });
  }

  bool read_scores(JsonReader& json) {
    return json.array([&] {
      return json.take('[') && json.string(texts_) && end_token() && json.take(',') &&
             decimals.emplace_back(json.number()).find('.') != std::string_view::npos && json.take(']');
    });
  }

  bool read_merges(JsonReader& json) {
    auto read_merge = [&] {
      const size_t start = parts_.size();
      if (json.take('[')) {
        if (!json.string(parts_)) return false;
        edges_.push_back(static_cast<u32>(parts_.size()));
        if (!(json.take(',') && json.string(parts_) && json.take(']'))) return false;
      } else {
        if (!json.string(parts_)) return false;
        const std::string_view merge = view_of(&parts_[start], parts_.end());
        const size_t space = merge.find(' ');
        if (space == merge.npos || space != merge.rfind(' ') || merge.starts_with("#version")) return false;
        parts_.set_end(std::copy(&parts_[start + space + 1], parts_.end(), &parts_[start + space]));
        edges_.push_back(static_cast<u32>(start + space));
      }
      edges_.push_back(static_cast<u32>(parts_.size()));
      return true;
    };
    return json.array(read_merge);
  }

  Buffer<u8> texts_;
  std::vector<size_t> ends_{0};
  Buffer<u8> parts_;  // of the merges, end to end, so the result of each is there too
  std::vector<u32> edges_{0};
};

// Equal to engine.models.unigram.parse_score for a plain decimal of up to 20 characters; any other gives NaN.
inline double plain_score(std::string_view decimal) {
  if (decimal.size() > 20 || decimal.find_first_of("eE") != decimal.npos) return std::nan("");
  u64 digits = 0;
  double scale = 1;
  bool is_fraction = false;
  for (char mark : decimal.substr(decimal[0] == '-')) {
    if (is_fraction) scale *= 10;
    if (mark == '.') {
      is_fraction = true;
    } else {
      digits = digits * 10 + (mark - '0');
    }
  }
  return (decimal[0] == '-' ? -1 : 1) * (static_cast<double>(digits) / scale);
}

}  // namespace tokcli
