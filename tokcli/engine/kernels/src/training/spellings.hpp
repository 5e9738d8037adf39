// The text of each token, by which language-parity BPE breaks ties. Equal to comparing Python's strings.
#pragma once

#include <string>
#include <vector>

#include "base/basics.hpp"

namespace tokcli {

// Keeps each token's text, so that two pairs can be compared.
class Spellings {
 public:
  void append(std::string text) {
    u64 start = 0;
    for (size_t at = 0; at < 8; ++at) start = start << 8 | (at < text.size() ? static_cast<u8>(text[at]) : 0);
    starts_.push_back(start);
    texts_.push_back(std::move(text));
  }

  size_t size() const { return texts_.size(); }

  bool is_less(u32 first, u32 second) const {
    return starts_[first] != starts_[second] ? starts_[first] < starts_[second] : texts_[first] < texts_[second];
  }

 private:
  std::vector<u64> starts_;  // The first eight bytes settle nearly every comparison.
  std::vector<std::string> texts_;
};

}  // namespace tokcli
