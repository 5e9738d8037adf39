// Reads ordinary JSON. At anything else, valid or not, a function returns false, and the caller leaves the text to
// Python's parsers, which also word the errors. The text's UTF-8 is not checked here.
#pragma once

#include <array>
#include <charconv>

#include "base/utf8.hpp"

namespace tokcli {

// Walks through one JSON text, a value at a time.
class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : at(bytes_of(text)), end_(at + text.size()) {}

  // The next byte that is not white space, or 0 at the end.
  u8 peek() {
    while (at < end_ && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) ++at;
    return at < end_ ? *at : 0;
  }
  bool take(u8 mark) { return peek() == mark && ++at; }
  bool is_over() { return !peek() && at == end_; }

  // Appends the string's text.
  bool string(Buffer<u8>& text) {
    if (!take('"')) return false;
    for (;;) {
      copy_plain(text);
      if (at == end_ || *at < ' ') return false;
      if (*at++ == '"') return true;
      if (!unescape(text)) return false;
    }
  }

  // The number as it is written, or nothing.
  std::string_view number() {
    constexpr std::ptrdiff_t kLongest = 100;
    auto skip = [&](std::string_view marks) { return at < end_ && marks.find(*at) != marks.npos && ++at; };
    auto digits = [&] {
      const u8* const first = at;
      while (at < end_ && *at >= '0' && *at <= '9') ++at;
      return at > first;
    };
    peek();
    const u8* const start = at;
    skip("-");
    bool is_whole = (skip("0") || digits()) && (!skip(".") || digits());
    if (is_whole && skip("eE")) {
      skip("+-");
      is_whole = digits();
    }
    return view_of(start, is_whole && at - start <= kLongest ? at : start);
  }

  // `item()` reads one.
  template <class Item>
  bool array(Item item) {
    return list('[', ']', item);
  }

  // `value(key)` reads one. The key lasts until it reads another object or skips a value.
  template <class Value>
  bool object(Value value) {
    return list('{', '}',
                [&] { return scratch_string() && take(':') && value(view_of(scratch_.begin(), scratch_.end())); });
  }

  bool skip_value(int depth_left = 64) {
    switch (peek()) {
      case '"':
        return scratch_string();
      case '[':
        return depth_left && array([&] { return skip_value(depth_left - 1); });
      case '{':
        return depth_left && object([&](std::string_view) { return skip_value(depth_left - 1); });
    }
    for (std::string_view word : {"true", "false", "null"}) {
      if (view_of(at, end_).starts_with(word)) {
        at += word.size();
        return true;
      }
    }
    return !number().empty();
  }

  void restart(std::string_view text) {
    at = bytes_of(text);
    end_ = at + text.size();
  }

  const u8* at;

 private:
  template <class Item>
  bool list(u8 opening, u8 closing, Item item) {
    if (!take(opening)) return false;
    if (take(closing)) return true;
    do {
      if (!item()) return false;
    } while (take(','));
    return take(closing);
  }

  bool scratch_string() {
    scratch_.clear();
    return string(scratch_);
  }

  // What a backslash and this letter stand for, or 0. It is 0 for `u` as well.
  static u8 meaning_of(u8 letter) {
    static constexpr auto kMeanings = [] {
      std::array<u8, 256> meanings{};
      for (std::string_view pair : {"\"\"", "\\\\", "//", "b\b", "f\f", "n\n", "r\r", "t\t"})
        meanings[pair[0]] = pair[1];
      return meanings;
    }();
    return kMeanings[letter];
  }

  // This copies up to a quote, a control character or a backslash, and may take escapes of one letter on its way.
  void copy_plain(Buffer<u8>& text) {
#if defined(TOKCLI_SSE2) || defined(TOKCLI_NEON)
    // One scan serves all the escapes in 64 bytes. Each copy is of 64 bytes too, so it may read twice as far.
    for (const u8* window = at; end_ - window > 128; at = window) {
      u8* out = text.room(64);
      int done = 0;
      for (u64 stops = bytes_special_in_json(window); stops; stops &= ~(u64{3} << (done - 2))) {
        const int stop = std::countr_zero(stops);
        std::memcpy(out, window + done, 64);
        out += stop - done;
        const u8 meaning = window[stop] == '\\' ? meaning_of(window[stop + 1]) : 0;
        if (!meaning) {
          at = window + stop;
          return text.set_end(out);
        }
        *out++ = meaning;
        done = stop + 2;
      }
      std::memcpy(out, window + done, 64);
      text.set_end(out + std::max(64 - done, 0));
      window += std::max(done, 64);
    }
    while (end_ - at >= 64) {
      u8* const out = text.room(64);
      const u64 stops = bytes_special_in_json(at);
      std::memcpy(out, at, 64);
      text.set_end(out + std::countr_zero(stops));
      at += std::countr_zero(stops);
      if (stops) return;
    }
#endif
    while (at < end_ && *at >= ' ' && *at != '"' && *at != '\\') text.push_back(*at++);
  }

  bool unescape(Buffer<u8>& text) {
    if (at == end_) return false;
    if (*at != 'u') {
      text.push_back(meaning_of(*at));
      return meaning_of(*at++);
    }
    u32 point = code_unit();
    if (point >> 10 == 0xD800 >> 10 && at < end_ && *at++ == '\\') {
      const u32 low = code_unit();
      point = low >> 10 == 0xDC00 >> 10 ? 0x10000 + ((point & 0x3FF) << 10 | (low & 0x3FF)) : kNone;
    }
    if (point == kNone || point >> 11 == 0xD800 >> 11) return false;
    text.set_end(write_char(point, text.room(4)));
    return true;
  }

  // From "u00e9", or else kNone.
  u32 code_unit() {
    if (end_ - at < 5 || *at != 'u') return kNone;
    const char* const digits = reinterpret_cast<const char*>(at + 1);
    u32 unit = 0;
    at += 5;
    return std::from_chars(digits, digits + 4, unit, 16).ptr == digits + 4 ? unit : kNone;
  }

  const u8* end_;
  Buffer<u8> scratch_;
};

// Appends the text in one field of the next value. False unless that is an object with the field once.
inline bool read_field(JsonReader& json, std::string_view field, Buffer<u8>& texts, Buffer<u32>& ends) {
  bool is_found = false;
  auto value = [&](std::string_view key) {
    return key == field ? !std::exchange(is_found, true) && json.string(texts) : json.skip_value();
  };
  if (!json.object(value) || !is_found) return false;
  ends.push_back(static_cast<u32>(texts.size()));
  return true;
}

// A short cut through corpus/readers/json_values.py, for lines that are an object each.
inline bool field_texts(std::string_view lines, std::string_view field, Buffer<u8>& texts, Buffer<u32>& ends) {
  JsonReader json({});
  texts.room(lines.size());
  while (!lines.empty()) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(line.size() + 1, lines.size()));
    json.restart(line);
    if (!read_field(json, field, texts, ends) || !json.is_over()) return false;
  }
  return true;
}

// Equal to engine.kernels.records.records_end.
inline std::pair<size_t, bool> records_end(std::string_view data, bool in_array) {
  std::pair<size_t, bool> end{0, in_array};
  size_t depth = in_array;
  for (size_t at = 0; at < data.size(); ++at) {
    const char mark = data[at];
    if (mark == '"') {
      // A quote ends the string if an even number of backslashes stands before it.
      size_t backslashes = 1;
      while (backslashes % 2) {
        at = data.find('"', at + 1);
        if (at == data.npos) return end;
        backslashes = 0;
        while (data[at - 1 - backslashes] == '\\') ++backslashes;
      }
      if (!depth) end = {at + 1, false};
    } else if (mark == '[' || mark == '{') {
      if (!depth) in_array = mark == '[';
      ++depth;
    } else if (mark == ']' || mark == '}') {
      if (depth) --depth;
      if (!depth) end = {at + 1, false};
    } else if (mark == ',' && depth == 1 && in_array) {
      end = {at + 1, true};
    }
  }
  return end;
}

// Gives what corpus/readers/json_values.py gives, where every record is an object with text in the field.
inline bool value_texts(std::string_view data, std::string_view field, bool in_array, bool ends_in_array, u64 line,
                        Buffer<u8>& texts, Buffer<u32>& ends, Buffer<u64>& lines) {
  JsonReader json(data);
  texts.room(data.size());
  const u8* counted = json.at;
  while (!json.is_over()) {
    if (json.take(in_array ? ']' : '[')) {
      in_array = !in_array;
      continue;
    }
    line += std::count(counted, json.at, '\n');
    counted = json.at;
    lines.push_back(line);
    if (!read_field(json, field, texts, ends)) return false;
    if (in_array && !json.take(',') && json.peek() != ']') return false;
  }
  return in_array == ends_in_array;
}

}  // namespace tokcli
