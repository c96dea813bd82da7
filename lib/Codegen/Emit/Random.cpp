// Random numbers as a function of the seed, the call, the stream and the
// element's position.

#include "Arithmetic.h"
#include "headwater/Runtime/KernelAbi.h"

#include <array>
#include <cmath>

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

using Words = std::array<Reg, 4>;

/// A mask's element takes half a word, so one draw serves this many.
static constexpr unsigned kMaskElements = 8;

/// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1,
/// 2, 3". The counter is (position, call, stream).
static Words draw(KernelBuilder &b, Reg position, int64_t stream) {
  Type narrow = b.getIntegerType(32, false), wide = b.getIntegerType(64, false);
  // A vector multiplies the low halves of wide lanes, so its words stay there.
  Type word = position.getLanes() > 1 ? wide : narrow;
  auto loadControl = [&](size_t offset) {
    return b.hoistTo(b.getEntry(), [&] {
      Reg at = b.get(offset / sizeof(uint32_t));
      return b.convert(b.load({b.getControl(), narrow, at}), word);
    });
  };
  auto multiply = [&](Reg x, uint32_t factor) {
    return b.convert(b.convert(x, narrow), wide) * factor;
  };
  Reg key0 = loadControl(offsetof(Control, seed));
  Reg key1 = loadControl(offsetof(Control, seed) + sizeof(uint32_t));
  // The stream is an argument, so that equal layers have equal kernels.
  Words x = {b.convert(position, word), b.convert(position >> 32, word),
             loadControl(offsetof(Control, call)),
             b.convert(b.getArgument(stream), word)};
  for (int round = 0; round < 10; ++round) {
    Reg first = multiply(x[0], 0xD2511F53), second = multiply(x[2], 0xCD9E8D57);
    x = {b.convert(second >> 32, word) ^ x[1] ^ key0, b.convert(second, word),
         b.convert(first >> 32, word) ^ x[3] ^ key1, b.convert(first, word)};
    key0 = key0 + 0x9E3779B9;
    key1 = key1 + 0xBB67AE85;
  }
  for (Reg &part : x)
    part = b.convert(part, narrow);
  return x;
}

/// The vector whose lane i is the lane `source(i)` of `input`.
static Reg rearrange(Reg input, unsigned lanes,
                     function_ref<unsigned(unsigned)> source) {
  SmallVector<int32_t> sources;
  for (unsigned lane : llvm::seq(lanes))
    sources.push_back(source(lane) % input.getLanes());
  return input.builder->permute(input, sources);
}

/// The 16 bits of each of several adjacent positions, from the few draws that
/// cover them.
static Reg drawAdjacent(KernelBuilder &b, IndexAlgebra &indices,
                        const Index &position, int64_t stream) {
  unsigned alignment = std::min(indices.getAlignment(position), kMaskElements);
  unsigned draws = llvm::PowerOf2Ceil(llvm::divideCeil(
      position.lanes + kMaskElements - alignment, kMaskElements));
  if (alignment >= position.lanes)
    draws = 1;
  Reg first = indices.emit(position), counter = first >> 3;
  Words x =
      draw(b, draws == 1 ? counter : counter + b.getLaneNumbers(draws), stream);

  Regs parts;
  for (Reg word : x)
    parts.append({word & 0xffff, word >> 16});
  unsigned count = draws * kMaskElements;
  Reg halves = rearrange(b.pack(parts), count, [&](unsigned lane) {
    return lane % kMaskElements * draws + lane / kMaskElements;
  });
  // The first position's half moves to the first lane.
  for (unsigned distance = kMaskElements / 2; distance >= alignment;
       distance /= 2)
    halves = where(equal(first & distance, 0), halves,
                   rearrange(halves, count,
                             [&](unsigned lane) { return lane + distance; }));
  return rearrange(halves, position.lanes, [](unsigned lane) { return lane; });
}

/// The 16 bits of each lane, from a draw of its own.
static Reg drawApart(KernelBuilder &b, Reg positions, int64_t stream) {
  Words x = draw(b, positions >> 3, stream);
  Reg low = b.convert(positions, x[0].getType());
  Reg isEven = equal(low & 2, 0);
  Reg word = where(equal(low & 4, 0), where(isEven, x[0], x[1]),
                   where(isEven, x[2], x[3]));
  return where(equal(low & 1, 0), word & 0xffff, word >> 16);
}

Reg codegen::emitRandom(KernelBuilder &b, IndexAlgebra &indices, Operation *op,
                        const Index &position) {
  if (auto mask = dyn_cast<RandomMaskOp>(op)) {
    Reg halves =
        position.laneStride == 1
            ? drawAdjacent(b, indices, position, mask.getStream())
            : drawApart(b, indices.emitAllLanes(position), mask.getStream());
    return halves.like(std::lround(mask.getRatio() * 0x10000)) <= halves;
  }
  auto uniform = cast<RandomUniformOp>(op);
  auto type = cast<FloatType>(elementTypeOf(uniform));
  Words x = draw(b, indices.emitAllLanes(position), uniform.getStream());
  Type wide = b.getIntegerType(64, false);
  Reg bits = b.convert(x[0], wide) << 32 | b.convert(x[1], wide);
  int digits = static_cast<int>(type.getFPMantissaWidth());
  return b.convert(bits >> (64 - digits), type) * std::ldexp(1.0, -digits);
}
