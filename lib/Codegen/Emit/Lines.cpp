// The scan and sort schedules, which work on the lines along one axis.

#include "Schedules.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

namespace {
/// The lines of an array along one of its axes.
struct Lines {
  Lines(Elements &elements, Value array, int64_t axis)
      : indices(elements.indices),
        outer(product(shapeOf(array).take_front(axis))),
        length(shapeOf(array)[axis]),
        inner(product(shapeOf(array).drop_front(axis + 1))),
        count(outer * inner) {}

  /// Chooses the line that `at` refers to.
  void enter(Reg line) {
    start = *indices.remap(indices.define(line, count), {outer, inner},
                           {length * inner, 1});
  }

  Index at(Reg element) const {
    return indices.add(start, indices.define(element, length) * inner);
  }

  IndexAlgebra &indices;
  Extent outer, length, inner, count;
  Index start;
};
} // namespace

/// The sums of `own` over the lanes before this one, and over the whole warp.
static std::pair<Reg, Reg> scanWarp(const Reducer &reducer, Reg own, Reg lane) {
  Reg before = reducer.start(1)[0];
  auto add = [&](Reg lhs, Reg rhs) { return reducer.merge(lhs, rhs)[0]; };
  for (unsigned mask = 1; mask < kWarp; mask *= 2) {
    Reg other = own.builder->shuffleXor(own, mask);
    before = where(equal(lane & mask, 0), before, add(before, other));
    own = add(own, other);
  }
  return {before, own};
}

/// A block has a line, and each warp a piece of it, which it reads twice: for
/// its sum, and to scan it from the sum of the pieces before.
static EmittedKernel scanByBlocks(Elements &elements, CumSumOp op, Lines &lines,
                                  const Reducer &reducer) {
  KernelBuilder &b = elements.b;
  unsigned warps = lines.count == 1 || lines.length.estimate() > 4096 ? 32 : 4;
  lines.enter(b.getBlock());
  Reg thread = b.getThread(), warp = quotient(thread, b.get(kWarp));
  Reg lane = thread & (kWarp - 1), length = b.get(lines.length);
  Reg piece = b.get(ceilDiv(lines.length, warps * kWarp) * kWarp);
  Reg begin = warp * piece, end = smaller(begin + piece, length);
  Reg zero = reducer.start(1)[0];
  auto add = [&](Reg lhs, Reg rhs) { return reducer.merge(lhs, rhs)[0]; };
  auto locate = [&](Reg i) {
    return lines.at(op.getReverse() ? length - 1 - i : i);
  };
  auto addElement = [&](Reg i, ArrayRef<Reg> sum) {
    return reducer.add(sum, elements.get(op.getInput(), locate(i)));
  };

  Reg own = b.loop(begin + lane, end, b.get(kWarp), zero, addElement)[0];
  Reg total = scanWarp(reducer, own, lane).second;
  Value totals = b.allocateShared(total.getType(), warps);
  b.when(equal(lane, 0),
         [&] { b.store({totals, total.getType(), warp}, total); });
  b.barrier();
  Reg earlier = b.branch(
      lane < warp, [&] { return b.load({totals, total.getType(), lane}); },
      [&] { return zero; });

  auto scanNext = [&](Reg first, ArrayRef<Reg> carry) {
    Reg i = first + lane, exists = i < end;
    Reg element =
        b.updateIf(exists, zero, [&] { return addElement(i, zero); })[0];
    auto [before, all] = scanWarp(reducer, element, lane);
    b.when(exists, [&] {
      elements.store(0, locate(i),
                     reducer.finish(add(carry[0], add(before, element))));
    });
    return Regs{add(carry[0], all)};
  };
  b.loop(begin, end, b.get(kWarp), scanWarp(reducer, earlier, lane).second,
         scanNext);
  return elements.finish(lines.count, warps * kWarp);
}

EmittedKernel codegen::emitScan(Elements &elements) {
  KernelBuilder &b = elements.b;
  auto op = elements.getResults().front().getDefiningOp<CumSumOp>();
  Lines lines(elements, op, op.getAxis());
  bool isGpu = elements.machine.isGpu;
  Reducer reducer(b, Reduction::Sum, elementTypeOf(op),
                  !isGpu && isLongSum(lines.length));
  if (isGpu && lines.length.estimate() >= kWarp &&
      lines.inner.estimate() < kWarp)
    return scanByBlocks(elements, op, lines, reducer);

  // Where lines are short or lie side by side, each has one thread.
  Reg length = b.get(lines.length);
  auto scanNext = [&](Reg i, ArrayRef<Reg> before) {
    Index position = lines.at(op.getReverse() ? length - 1 - i : i);
    Regs next = reducer.add(before, elements.get(op.getInput(), position));
    elements.store(0, position, reducer.finish(next));
    return next;
  };
  unsigned threads = isGpu ? 128 : 1, perBlock = isGpu ? threads : 16;
  Reg first = b.getBlock() * perBlock;
  b.loop(isGpu ? first + b.getThread() : first,
         smaller(first + perBlock, b.get(lines.count)), b.get(threads),
         [&](Reg line) {
           lines.enter(line);
           b.loop(b.get(0), length, b.get(1), reducer.start(1), scanNext);
         });
  return elements.finish(ceilDiv(lines.count, perBlock), threads);
}

/// NaN sorts above every number.
static Reg isBelow(Reg lhs, Reg rhs) {
  Reg isLess = lhs < rhs;
  return lhs.isFloat() ? isLess | (unequal(rhs, rhs) & equal(lhs, lhs))
                       : isLess;
}

/// A bitonic network sorts the positions where they are stored. All of its
/// comparisons point the same way, so those past the end can be left out, and
/// ties go by position, which makes the sort stable.
EmittedKernel codegen::emitSort(Elements &elements) {
  KernelBuilder &b = elements.b;
  auto op = elements.getResults().front().getDefiningOp<ArgSortOp>();
  Lines lines(elements, op, op.getAxis());
  bool isGpu = elements.machine.isGpu;
  double size = lines.length.estimate();
  unsigned threads = !isGpu          ? 1
                     : size <= kWarp ? kWarp
                     : size <= 1024  ? 256
                                     : 1024;
  Reg thread = isGpu ? b.getThread() : b.get(0), length = b.get(lines.length);
  lines.enter(b.getBlock());
  auto getPlace = [&](Reg i) { return elements.getOutput(0, lines.at(i)); };
  auto forAll = [&](function_ref<void(Reg)> body) {
    b.loop(thread, length, b.get(threads), body);
    if (isGpu)
      b.barrier();
  };
  auto order = [&](Reg low, Reg high) {
    Reg first = b.load(getPlace(low)), second = b.load(getPlace(high));
    Reg x = elements.get(op.getInput(), lines.at(first));
    Reg y = elements.get(op.getInput(), lines.at(second));
    if (op.getDescending())
      std::swap(x, y);
    Reg isTiedWrong = (isBelow(x, y) ^ 1) & (second < first);
    b.when(isBelow(y, x) | isTiedWrong, [&] {
      b.store(getPlace(low), second);
      b.store(getPlace(high), first);
    });
  };

  forAll([&](Reg i) { b.store(getPlace(i), i); });
  Reg one = b.get(1);
  Reg levels = b.loop(
      b.get(0), b.get(62), one, b.get(0), [&](Reg level, ArrayRef<Reg> count) {
        return Regs{where((one << level) < length, level + 1, count[0])};
      })[0];
  b.loop(b.get(0), levels, one, [&](Reg level) {
    b.loop(b.get(0), level + 1, one, [&](Reg step) {
      // A level's first step mirrors each run; the others halve the distance.
      Reg mask =
          where(equal(step, 0), (b.get(2) << level) - 1, one << (level - step));
      forAll([&](Reg i) {
        Reg partner = i ^ mask;
        b.when((i < partner) & (partner < length), [&] { order(i, partner); });
      });
    });
  });
  return elements.finish(lines.count, threads);
}
