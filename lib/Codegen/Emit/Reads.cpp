// Where a kernel reads its inputs, compared with where it writes.

#include "Schedules.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;
using plan::FusionOp;

Value codegen::getVisited(Value result) {
  Operation *op = result.getDefiningOp();
  return isa_and_present<plan::PartialReduceOp, plan::PlaceOp>(op)
             ? op->getOperand(0)
             : result;
}

bool codegen::readsColumns(FusionOp fusion, Extent count) {
  return llvm::any_of(fusion.getBody()->getOps<TransposeOp>(),
                      [&](TransposeOp op) {
                        return countOf(op) == count && rankOf(op) > 0 &&
                               op.getPermutation().back() != rankOf(op) - 1;
                      });
}

DenseSet<Value> codegen::findAbove(FusionOp fusion,
                                   function_ref<bool(OpOperand &)> isMarked) {
  DenseSet<Value> found;
  for (Operation &op : llvm::reverse(fusion.getBody()->without_terminator()))
    for (OpOperand &use : op.getOpOperands())
      if (found.contains(op.getResult(0)) || isMarked(use))
        found.insert(use.get());
  return found;
}

/// The values of which one row is read on behalf of another.
static DenseSet<Value> findReadAcross(FusionOp fusion, Extent rows) {
  return findAbove(fusion, [&](OpOperand &use) {
    return !isa<plan::PartialReduceOp>(use.getOwner()) &&
           !plan::divides(rows, plan::getIndependentRows(use));
  });
}

SetVector<Value> codegen::findRowValues(FusionOp fusion, Extent rows) {
  DenseSet<Value> readAcross = findReadAcross(fusion, rows);
  SetVector<Value> values;
  for (Operation &op : fusion.getBody()->without_terminator())
    if (Value result = op.getResult(0);
        countOf(result) == rows && !readAcross.contains(result) &&
        !isa<plan::PartialReduceOp, plan::PlaceOp>(op))
      values.insert(result);
  return values;
}

bool codegen::isRowReduction(Value value, Extent length) {
  auto op = value.getDefiningOp<ReduceOp>();
  if (!op || countOf(op.getInput()) != countOf(op) * length)
    return false;
  return op->getParentOfType<FusionOp>().getSchedule() == plan::kColumn ||
         plan::getIndependentRows(op.getInputMutable()) == countOf(op);
}

namespace {
/// How a value's positions follow those of the results: each `full` elements of
/// a result read the `kept` of the value that correspond to the first of them.
struct Correspondence {
  Extent full, kept;
  bool operator==(const Correspondence &) const = default;
};
} // namespace

static const Correspondence kSame{1, 1}, kUnrelated{0, -1};

/// Of a slice or a pad that keeps a start of one axis.
template <typename Op>
static Correspondence getWindow(Op op, Value whole, Value part) {
  int64_t axis = 0, rank = rankOf(whole);
  while (axis < rank && op.keepsAxis(axis))
    ++axis;
  for (int64_t other : llvm::seq(axis, rank))
    if (other == axis ? op.getStarts()[axis] != 0 || op.getSteps()[axis] != 1
                      : !op.keepsAxis(other))
      return kUnrelated;
  return {product(shapeOf(whole).drop_front(axis)),
          product(shapeOf(part).drop_front(axis))};
}

static Correspondence follow(OpOperand &use, Correspondence result) {
  Operation *op = use.getOwner();
  if (op->hasTrait<Pointwise>() ||
      isa<ReshapeOp, plan::PartialReduceOp, plan::PlaceOp>(op))
    return result;
  if (auto pad = dyn_cast<PadOp>(op);
      pad && result == kSame && use.getOperandNumber() == 0)
    return getWindow(pad, pad.getResult(), pad.getInput());
  if (auto slice = dyn_cast<SliceOp>(op); slice && result != kUnrelated)
    if (getWindow(slice, slice.getInput(), slice.getResult()) == result)
      return kSame;
  return kUnrelated;
}

/// Whether a kernel, once it has begun to store, reads `input` only where it is
/// about to store. The `settled` values are computed before that.
static bool isReadInPlace(FusionOp fusion, Value input,
                          const SetVector<Value> &settled) {
  DenseMap<Value, Correspondence> reads;
  auto note = [&](Value value, Correspondence how) {
    if (!settled.contains(value) &&
        reads.try_emplace(value, how).first->second != how)
      reads[value] = kUnrelated;
  };
  for (Value result : fusion.getBody()->getTerminator()->getOperands())
    note(result, kSame);
  for (Operation &op : llvm::reverse(fusion.getBody()->without_terminator()))
    if (reads.contains(op.getResult(0)))
      for (OpOperand &use : op.getOpOperands())
        note(use.get(), follow(use, reads.at(op.getResult(0))));
  return !reads.contains(input) || reads.at(input) == kSame;
}

bool codegen::mayOverwrite(FusionOp fusion, unsigned output, unsigned input) {
  if (std::optional<ArrayRef<int64_t>> ties = fusion.getTies())
    return (*ties)[output] == input;
  Value result = fusion.getBody()->getTerminator()->getOperand(output);
  Value argument = fusion.getBody()->getArgument(input);
  if (getVisited(result) != result || countOf(result) != countOf(argument) ||
      typeOf(result).getNumBytes() != typeOf(argument).getNumBytes())
    return false;
  if (fusion.getSchedule() == plan::kLoop)
    return isReadInPlace(fusion, argument, {});
  if (fusion.getSchedule() != plan::kRow)
    return false;

  Extent rows = fusion.getSpace()->front(), length = fusion.getSpace()->back();
  // Idle threads read what others overwrite, and must not fault on it.
  auto isIndex = [](OpOperand &use) {
    return isa<GatherOp>(use.getOwner()) && use.getOperandNumber() > 0;
  };
  if (countOf(result) == rows ||
      findReadAcross(fusion, rows).contains(argument) ||
      findAbove(fusion, isIndex).contains(argument))
    return false;
  // Unless it reduces them, a kernel shares rows out between blocks.
  SetVector<Value> settled = findRowValues(fusion, rows);
  if (llvm::none_of(settled,
                    [&](Value value) { return isRowReduction(value, length); }))
    settled.clear();
  return isReadInPlace(fusion, argument, settled);
}
