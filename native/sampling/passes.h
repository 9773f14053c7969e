// What sampling does to every token of a vocabulary, for one instruction set. All sets give the
// same bits, so a seed picks the same tokens from the same logits on every CPU.
#pragma once

#include <cstdint>

namespace numadeck::sampling {

// Each pass covers one chunk of tokens. Draws use chunks too, so seeded replies depend on this.
inline constexpr int kChunk = 256;
// A set of tokens has bit t % 32 of word t / 32 set for token t.
inline constexpr int kWordBits = 32;
inline constexpr int kChunkWords = kChunk / kWordBits;

struct Passes {
  // Ignores NaNs.
  float (*largest)(const float* scores);
  // Raises each of `tops` to the score in its place, if that is higher.
  void (*raise)(const float* scores, float* tops);
  void (*copy)(const float* scores, float* out);
  // Tokens that are not `allowed` get minus infinity.
  void (*copy_allowed)(const float* scores, const uint32_t* allowed, float* out);
  // The set of tokens that score at least `lowest`.
  void (*mark)(const float* scores, float lowest, uint32_t* marked);
  // weights = exp((scores - top) * scale), or 0 for a NaN. The two may be the same memory.
  void (*weigh)(const float* scores, float top, float scale, float* weights);
  float (*sum)(const float* weights);
};

extern const Passes kPortablePasses, kAvx2Passes;

}  // namespace numadeck::sampling
