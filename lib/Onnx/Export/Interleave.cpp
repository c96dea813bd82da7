// A pool's taps are slices with steps, which are slow along a last axis. Their
// gradient is a sum of pads with steps, each of which takes five nodes. Here
// one transpose separates the phases, and one interleaves the dense sums.

#include "Exporter.h"

#include "headwater/Dialect/Graph/Builder.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// With more, a transpose moves too much that a slice would not read.
static constexpr int64_t kMostPhases = 3;

namespace {
/// Zeros, with the input at `start`, `start + step`, ... along one axis. What
/// falls outside of the axis is left out.
struct Comb {
  Value input;
  int64_t axis, step, start;
};
} // namespace

static std::optional<Comb> matchComb(Value value) {
  auto slice = value.getDefiningOp<SliceOp>();
  auto pad = (slice ? slice.getInput() : value).getDefiningOp<PadOp>();
  if (!pad || !value.hasOneUse() || getSplat(pad.getFill()) != 0)
    return std::nullopt;
  int64_t axis = llvm::max_element(pad.getSteps()) - pad.getSteps().begin();
  for (int64_t other : getAxes(rankOf(pad), axis))
    if (!pad.keepsAxis(other) || (slice && !slice.keepsAxis(other)))
      return std::nullopt;
  Extent start = pad.getStarts()[axis] - (slice ? slice.getStarts()[axis] : 0);
  if (pad.getSteps()[axis] < 2 || (slice && slice.getSteps()[axis] != 1) ||
      !getConstants(
          {start, shapeOf(value)[axis], shapeOf(pad.getInput())[axis]}))
    return std::nullopt;
  return Comb{pad.getInput(), axis, pad.getSteps()[axis], start.getOffset()};
}

/// Nothing unless all terms are combs of one axis and step.
static SmallVector<Comb> matchTerms(AddOp sum) {
  SmallVector<Comb> combs;
  SmallVector<Value> pending(sum->getOperands());
  while (!pending.empty()) {
    Value term = pending.pop_back_val();
    if (auto inner = term.getDefiningOp<AddOp>(); inner && term.hasOneUse()) {
      pending.append({inner.getLhs(), inner.getRhs()});
      continue;
    }
    std::optional<Comb> comb = matchComb(term);
    if (!comb || (!combs.empty() &&
                  (comb->axis != combs[0].axis || comb->step != combs[0].step)))
      return {};
    combs.push_back(*comb);
  }
  return combs;
}

Value exporter::interleaveTerms(GraphBuilder &b, AddOp sum) {
  if (sum->hasOneUse() && isa<AddOp>(*sum->user_begin()))
    return {};
  SmallVector<Comb> combs = matchTerms(sum);
  if (combs.empty() || std::ssize(combs) < combs[0].step)
    return {};
  int64_t axis = combs[0].axis, step = combs[0].step;
  Shape dense(shapeOf(sum)), whole = dense;
  dense[axis] = ceilDiv(dense[axis], step);
  whole[axis] = dense[axis] * step;

  SmallVector<Array> phases(step);
  for (const Comb &comb : combs) {
    int64_t shift = llvm::divideFloorSigned(comb.start, step);
    Shape starts(dense.size(), 0);
    starts[axis] = std::max<int64_t>(shift, 0);
    Extent skipped = starts[axis] - shift;
    Extent count =
        min(shapeOf(comb.input)[axis] - skipped, dense[axis] - starts[axis]);
    if (!isProvablyLess(0, count))
      continue;
    Array term =
        b.pad(b.sliceAxis(comb.input, axis, skipped, count), dense, starts);
    Array &phase = phases[comb.start - shift * step];
    phase = phase ? phase + term : term;
  }

  // onnxruntime joins along a last axis slowly, so the phases start out first.
  Shape single = dense;
  single.insert(single.begin(), 1);
  SmallVector<Value> parts =
      llvm::map_to_vector(phases, [&](Array phase) -> Value {
        return phase ? b.reshape(phase, single)
                     : b.splat(0, sum.getType().withShape(single));
      });
  Axes order = getAxes(std::ssize(single), 0);
  order.insert(order.begin() + axis + 1, 0);
  return b.sliceAxis(b.reshape(b.transpose(b.concat(parts, 0), order), whole),
                     axis, 0, shapeOf(sum)[axis]);
}

Value exporter::takePhase(GraphBuilder &b, SliceOp op) {
  auto pad = op.getInput().getDefiningOp<PadOp>();
  Value input = pad ? pad.getInput() : op.getInput();
  int64_t last = rankOf(op) - 1, step = last < 0 ? 1 : op.getSteps().back();
  if (step < 2 || step > kMostPhases || (pad && pad.getSteps().back() != 1))
    return {};
  if (!typeOf(op).isFloat() || (input.hasOneUse() && op.getInput().hasOneUse()))
    return {};
  for (int64_t other : llvm::seq(last))
    if (!op.keepsAxis(other) || (pad && !pad.keepsAxis(other)))
      return {};
  auto sizes =
      getConstants({op.getStarts().back() - (pad ? pad.getStarts().back() : 0),
                    shapeOf(op).back(), shapeOf(input).back()});
  if (!sizes || (*sizes)[2] % step != 0)
    return {};
  int64_t start = (*sizes)[0], length = (*sizes)[2] / step;
  int64_t shift = llvm::divideFloorSigned(start, step);
  int64_t first = std::max<int64_t>(shift, 0);
  int64_t count = std::min(shift + (*sizes)[1], length) - first;
  if (count <= 0)
    return {};

  Shape dense(shapeOf(input)), starts(dense.size(), 0);
  dense.back() = length;
  starts.back() = first - shift;
  Array phases = b.transpose(b.reshape(input, {product(dense), step}), {1, 0});
  Array phase =
      b.reshape(b.sliceAxis(phases, 0, start - shift * step, 1), dense);
  return b.pad(b.sliceAxis(phase, last, first, count), shapeOf(op), starts, {},
               pad ? pad.getFill() : Value());
}
