// MLIR's own pipeliner moves only whole ops of a loop's body. Here, a load may
// stand in a branch, and must leave it without the arithmetic that waits for
// it.

#include "LoadAhead.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Iterators.h"
#include "mlir/IR/PatternMatch.h"

using namespace mlir;
using namespace headwater;
using codegen::Pipeline;
using LLVM::LoadOp;

/// The most registers that may wait for loads.
static constexpr unsigned kMostWords = 64;

/// Of a choice between inputs, the first stands for all.
static Value getBuffer(LoadOp load) {
  auto address = load.getAddr().getDefiningOp<LLVM::GEPOp>();
  Value buffer = address ? address.getBase() : load.getAddr();
  while (auto choice = buffer.getDefiningOp<LLVM::SelectOp>())
    buffer = choice.getTrueValue();
  return buffer;
}

namespace {
/// Some loads of a loop, and what their addresses and branches need of it.
class Slice {
public:
  Slice(scf::ForOp loop, ValueRange inputs) : loop(loop), inputs(inputs) {}

  /// Fails, and spoils the slice, unless the counter and the inputs decide all.
  LogicalResult add(LoadOp load) {
    loads.push_back(load);
    return require(load);
  }

  ArrayRef<Value> getLoads() const { return loads; }
  /// The other loads, which the chosen ones wait for.
  ArrayRef<LoadOp> getIndexLoads() const { return indexLoads; }

  /// Returns what the loads give in the iteration `counter`. One that would not
  /// be reached gives an undefined value.
  SmallVector<Value> clone(OpBuilder &b, Value counter);

private:
  LogicalResult require(Value value);
  void cloneBlock(OpBuilder &b, Block &block, IRMapping &mapping);
  void cloneBranch(OpBuilder &b, scf::IfOp branch, IRMapping &mapping);

  scf::ForOp loop;
  ValueRange inputs;
  SmallVector<Value> loads;
  SmallVector<LoadOp> indexLoads;
  DenseSet<Value> needed;
};
} // namespace

LogicalResult Slice::require(Value value) {
  for (SmallVector<Value> work = {value}; !work.empty();) {
    Value next = work.pop_back_val();
    if (loop.isDefinedOutsideOfLoop(next) || next == loop.getInductionVar() ||
        !needed.insert(next).second)
      continue;
    Operation *op = next.getDefiningOp();
    if (auto branch = dyn_cast_if_present<scf::IfOp>(op)) {
      unsigned number = cast<OpResult>(next).getResultNumber();
      work.append({branch.thenYield().getOperand(number),
                   branch.elseYield().getOperand(number)});
    } else if (auto load = dyn_cast_if_present<LoadOp>(op)) {
      if (!llvm::is_contained(inputs, getBuffer(load)))
        return failure();
      if (next != value)
        indexLoads.push_back(load);
    } else if (!op || op->getNumRegions() > 0 || !isMemoryEffectFree(op)) {
      return failure();
    }
    llvm::append_range(work, op->getOperands());
    for (op = op->getParentOp(); op != loop; op = op->getParentOp()) {
      auto branch = dyn_cast<scf::IfOp>(op);
      if (!branch)
        return failure();
      work.push_back(branch.getCondition());
    }
  }
  return success();
}

static Value getUndefined(OpBuilder &b, Value like) {
  return b.create<LLVM::UndefOp>(like.getLoc(), like.getType());
}

SmallVector<Value> Slice::clone(OpBuilder &b, Value counter) {
  IRMapping mapping;
  mapping.map(loop.getInductionVar(), counter);
  Value exists = b.create<LLVM::ICmpOp>(loop.getLoc(), LLVM::ICmpPredicate::slt,
                                        counter, loop.getUpperBound());
  auto start = [&](OpBuilder &inner, Location location) {
    cloneBlock(inner, *loop.getBody(), mapping);
    auto get = [&](Value load) { return mapping.lookup(load); };
    inner.create<scf::YieldOp>(location, llvm::map_to_vector(loads, get));
  };
  auto skip = [&](OpBuilder &inner, Location location) {
    auto get = [&](Value load) { return getUndefined(inner, load); };
    inner.create<scf::YieldOp>(location, llvm::map_to_vector(loads, get));
  };
  return b.create<scf::IfOp>(loop.getLoc(), exists, start, skip).getResults();
}

void Slice::cloneBlock(OpBuilder &b, Block &block, IRMapping &mapping) {
  for (Operation &op : block.without_terminator()) {
    if (auto branch = dyn_cast<scf::IfOp>(op))
      cloneBranch(b, branch, mapping);
    else if (op.getNumResults() == 1 && needed.contains(op.getResult(0)))
      b.clone(op, mapping);
  }
}

/// The copy gives the results that are needed, and the loads within.
void Slice::cloneBranch(OpBuilder &b, scf::IfOp branch, IRMapping &mapping) {
  SmallVector<Value> given;
  llvm::copy_if(branch.getResults(), std::back_inserter(given),
                [&](Value result) { return needed.contains(result); });
  llvm::copy_if(loads, std::back_inserter(given), [&](Value load) {
    return branch->isAncestor(load.getDefiningOp());
  });
  if (given.empty())
    return;

  auto cloneRegion = [&](Region &region, OpBuilder &inner, Location location) {
    if (!region.empty())
      cloneBlock(inner, region.front(), mapping);
    auto get = [&](Value value) -> Value {
      if (value.getDefiningOp() == branch)
        return mapping.lookupOrDefault(
            region.front().getTerminator()->getOperand(
                cast<OpResult>(value).getResultNumber()));
      if (region.isAncestor(value.getParentRegion()))
        return mapping.lookup(value);
      return getUndefined(inner, value);
    };
    inner.create<scf::YieldOp>(location, llvm::map_to_vector(given, get));
  };
  auto copy = b.create<scf::IfOp>(
      branch.getLoc(), mapping.lookupOrDefault(branch.getCondition()),
      std::bind_front(cloneRegion, std::ref(branch.getThenRegion())),
      std::bind_front(cloneRegion, std::ref(branch.getElseRegion())));
  mapping.map(given, copy.getResults());
}

/// Replaces the slice's loads with state of the loop, and returns the new loop.
static scf::ForOp rotate(scf::ForOp loop, Slice &slice) {
  IRRewriter b(loop);
  SmallVector<Value> first = slice.clone(b, loop.getLowerBound());

  // The copy is made aside, so that it is not met while the body is walked.
  Block ahead;
  b.setInsertionPointToStart(&ahead);
  SmallVector<Value> next = slice.clone(
      b, b.create<LLVM::AddOp>(loop.getLoc(), loop.getInductionVar(),
                               loop.getStep()));
  loop.getBody()->getOperations().splice(loop.getBody()->begin(),
                                         ahead.getOperations());
  auto carry = [&](OpBuilder &, Location, ArrayRef<BlockArgument> state) {
    for (auto [load, loaded] : llvm::zip_equal(slice.getLoads(), state))
      b.replaceOp(load.getDefiningOp(), loaded);
    return next;
  };
  return cast<scf::ForOp>(loop.replaceWithAdditionalYields(
                                  b, first,
                                  /*replaceInitOperandUsesInLoop=*/false, carry)
                              ->getOperation());
}

/// The registers that hold what `load` gives.
static unsigned countWords(LoadOp load) {
  return llvm::divideCeil(DataLayout().getTypeSize(load.getType()), 4U);
}

/// The first values of the state from `firstCarried` on, and what is loaded
/// outside of the loop for it.
static SmallVector<Value> findEarlierLoads(scf::ForOp loop,
                                           size_t firstCarried) {
  SetVector<Value> loads(llvm::from_range,
                         loop.getInitArgs().drop_front(firstCarried));
  if (loads.empty())
    return {};
  loop.walk([&](Operation *op) {
    for (Value operand : op->getOperands())
      if (operand.getDefiningOp<LoadOp>() &&
          loop.isDefinedOutsideOfLoop(operand))
        loads.insert(operand);
  });
  return llvm::to_vector(loads);
}

Pipeline codegen::startLoadsEarly(Operation *op, ValueRange inputs,
                                  ValueRange slow) {
  auto loop = cast<scf::ForOp>(op);
  size_t ownState = loop.getNumResults();
  loop.walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *inner) {
    if (inner != loop && isOpTriviallyDead(inner))
      inner->erase();
  });

  // Each round moves the loads that no other one waits for.
  SmallVector<LoadOp> pending;
  loop.walk([&](LoadOp load) { pending.push_back(load); });
  unsigned freeWords = kMostWords;
  while (!pending.empty()) {
    SmallVector<LoadOp> movable;
    DenseSet<Operation *> awaited;
    for (LoadOp load : pending) {
      Slice own(loop, inputs);
      if (!llvm::is_contained(slow, getBuffer(load)) || failed(own.add(load)))
        continue;
      movable.push_back(load);
      awaited.insert_range(own.getIndexLoads());
    }
    Slice slice(loop, inputs);
    for (LoadOp load : movable)
      if (!awaited.contains(load) && countWords(load) <= freeWords &&
          succeeded(slice.add(load)))
        freeWords -= countWords(load);
    if (slice.getLoads().empty())
      break;

    DenseSet<Value> tables;
    for (LoadOp load : slice.getIndexLoads())
      tables.insert(getBuffer(load));
    loop = rotate(loop, slice);
    pending.clear();
    loop.walk([&](LoadOp load) {
      if (tables.contains(getBuffer(load)))
        pending.push_back(load);
    });
  }
  return {loop, findEarlierLoads(loop, ownState)};
}
