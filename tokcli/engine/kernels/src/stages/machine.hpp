// A state machine over bytes, which notes its state after each of them. It starts in state 0.
//
// Each step waits for the one before, so a single walk leaves the processor idle. Eight stretches are walked side by
// side, each from a guessed state. A wrong guess soon leads to the same states as the right one, and is mended up to
// there.
#pragma once

#include <vector>

#include "base/buffer.hpp"

namespace tokcli {

// `kWay` is 1 to read forwards and -1 to read backwards. Pointers are to the byte that is read first.
template <int kWay>
class Machine {
 public:
  static constexpr size_t kLanes = 8, kStretch = 264, kRound = kLanes * kStretch;

  // `next(state, symbol)` gives the state to go to.
  template <class Next>
  explicit Machine(Next next) : table_(256 * kRow) {
    for (u32 state = 0; state < 256; ++state) {
      for (u32 symbol = 0; symbol < 256; ++symbol) table_[state * kRow + symbol] = next(state, symbol) * kRow;
    }
  }

  void walk(u8 state, const u8* symbols, u8* states, size_t count) const {
    const u16* const table = table_.data();
    for (size_t row = state * kRow; count--; symbols += kWay, states += kWay) {
      *states = static_cast<u8>(row = table[row + *symbols]);
    }
  }

  // Like `walk`, where `states` has the walk from some other state.
  void mend(u8 state, const u8* symbols, u8* states, size_t count) const {
    const u16* const table = table_.data();
    for (size_t row = state * kRow; count--; symbols += kWay, states += kWay) {
      row = table[row + *symbols];
      if (std::exchange(*states, static_cast<u8>(row)) == static_cast<u8>(row)) return;
    }
  }

  // Like `walk` from state 0.
  void run(const u8* symbols, u8* states, size_t count) const {
    u8 state = 0;
    for (; count >= kRound; count -= kRound) {
      guess(table_.data(), symbols, states);
      for (size_t lane = 0; lane < kLanes; ++lane, symbols += kLaneStep, states += kLaneStep) {
        mend(state, symbols, states, kStretch);
        state = states[kLaneStep - kWay];
      }
    }
    walk(state, symbols, states, count);
  }

 private:
  // An entry is where its state's row starts. With rows of 257, its low byte is the state too.
  static constexpr size_t kRow = 257;
  static constexpr std::ptrdiff_t kLaneStep = kWay * std::ptrdiff_t{kStretch};

  static void guess(const u16* table, const u8* symbols, u8* states) {
    size_t rows[kLanes] = {};
    for (size_t i = 0; i < kStretch; ++i, symbols += kWay, states += kWay) {
      for (std::ptrdiff_t lane = 0; lane < std::ptrdiff_t{kLanes}; ++lane) {
        rows[lane] = table[rows[lane] + symbols[lane * kLaneStep]];
        states[lane * kLaneStep] = static_cast<u8>(rows[lane]);
      }
    }
  }

  std::vector<u16> table_;
};

}  // namespace tokcli
