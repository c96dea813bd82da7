// What ops wait for, through their operands and through counts.

#include "Dependencies.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace headwater::graph;
using namespace headwater::upstream;

static void walkCounts(Operation *op, function_ref<void(Extent)> visit) {
  walkExtents(op, [&](Extent extent) {
    extent.walkSymbols([&](Extent symbol) {
      if (hasCount(symbol))
        visit(symbol);
    });
  });
}

Dependencies::Dependencies(Block &body) : body(body) {
  for (Operation &op : body) {
    if (isa<ReadExtentOp, OpaqueOp, NodeOp>(op))
      walkCounts(&op,
                 [&](Extent count) { definitions.try_emplace(count, &op); });
    op.walk([&](Operation *nested) {
      if (std::optional<int64_t> stream = getStream(nested))
        ++drawsByStream[*stream];
    });
  }
  auto addName = [&](Extent symbol) { names.insert(symbol.getAtom()->name); };
  llvm::for_each(llvm::make_first_range(definitions), addName);
  for (Type type : body.getArgumentTypes())
    if (auto array = dyn_cast<ArrayType>(type))
      for (Extent extent : array.getShape())
        extent.walkSymbols(addName);
}

Extent Dependencies::makeCount(StringRef stem) {
  std::string name = stem.str();
  for (unsigned suffix = 2; !names.insert(name).second; ++suffix)
    name = (stem + Twine(suffix)).str();
  return Extent::count(name);
}

SmallVector<Operation *>
Dependencies::getCountDefinitions(Operation *op) const {
  SmallVector<Operation *> found;
  if (!definitions.empty())
    walkCounts(op, [&](Extent count) {
      if (Operation *definition = definitions.lookup(count);
          definition && definition != op)
        found.push_back(definition);
    });
  return found;
}

SmallVector<Operation *> Dependencies::getInputs(Operation *op) const {
  SmallVector<Operation *> inputs = getCountDefinitions(op);
  for (Value operand : op->getOperands())
    if (Operation *definition = operand.getDefiningOp())
      inputs.push_back(definition);
  return inputs;
}

Operation *Dependencies::hoist(ArrayRef<Operation *> roots) {
  DenseSet<Operation *> early(roots.begin(), roots.end());
  for (Operation &op : llvm::reverse(body))
    if (early.contains(&op))
      early.insert_range(getInputs(&op));

  // A requirement stays ahead of the ops that rely on it.
  auto isEarly = [&](Operation *op) { return early.contains(op); };
  Operation *firstLate = nullptr;
  for (Operation &op : llvm::make_early_inc_range(body)) {
    if (!isEarly(&op) &&
        !(isa<RequireOp>(op) && llvm::all_of(getInputs(&op), isEarly)))
      firstLate = firstLate ? firstLate : &op;
    else if (firstLate)
      op.moveBefore(firstLate);
  }
  return firstLate;
}

bool Dependencies::drawsAlone(Operation *op) const {
  std::optional<int64_t> stream = getStream(op);
  return stream && drawsByStream.lookup(*stream) == 1;
}

std::optional<int64_t> headwater::upstream::getStream(Operation *op) {
  return TypeSwitch<Operation *, std::optional<int64_t>>(op)
      .Case<RandomMaskOp, RandomUniformOp>(
          [](auto op) { return op.getStream(); })
      .Case<AttentionOp, AttentionGradOp>(
          [](auto op) { return op.getDropoutStream(); })
      .Default([](Operation *) { return std::nullopt; });
}

bool headwater::upstream::usesLaterResults(Operation *op) {
  return llvm::any_of(llvm::drop_begin(op->getResults()),
                      [](Value result) { return !result.use_empty(); });
}

Operation *headwater::upstream::unshareBroadcast(OpOperand &use) {
  auto broadcast = use.get().getDefiningOp<BroadcastOp>();
  if (!broadcast || use.get().hasOneUse())
    return nullptr;
  Operation *copy = OpBuilder(use.getOwner()).clone(*broadcast);
  use.set(copy->getResult(0));
  return copy;
}

bool headwater::upstream::isRemovable(Operation *op) {
  // Opaque ops and nodes may define counts.
  return op->getNumResults() && !isa<OpaqueOp, NodeOp>(op) && isPure(op);
}

void headwater::upstream::eraseUnusedOps(Block &body) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
    if (op.use_empty() && isRemovable(&op))
      op.erase();
}
