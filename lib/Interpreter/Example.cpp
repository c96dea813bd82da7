#include "headwater/Interpreter/Example.h"

#include "headwater/Dialect/Plan/Ranks.h"
#include "headwater/Interpreter/Interpreter.h"
#include "headwater/Runtime/Entries.h"
#include "headwater/Runtime/IO/Convert.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// The elements of `value`, and of all that it is computed from.
static double countElements(Value value,
                            const llvm::StringMap<int64_t> &sizes) {
  double total = 0;
  SetVector<Value> sources;
  sources.insert(value);
  for (size_t next = 0; next < sources.size(); ++next) {
    if (auto type = dyn_cast<ArrayType>(sources[next].getType()))
      total += static_cast<double>(type.getNumElements().evaluate(
          [&](StringRef name) { return sizes.lookup(name); }));
    if (Operation *op = sources[next].getDefiningOp())
      sources.insert_range(op->getOperands());
  }
  return total;
}

/// `count`, or else a bound on it that takes at most `patience` elements.
static Value findAffordable(Value count, const llvm::StringMap<int64_t> &sizes,
                            double patience) {
  auto isAffordable = [&](Value value) {
    return countElements(value, sizes) <= patience;
  };
  if (auto least = count.getDefiningOp<MinOp>(); least && !isAffordable(count))
    for (Value bound : least->getOperands())
      if (isAffordable(bound))
        return bound;
  return count;
}

static const Tensor *findInput(BlockArgument argument,
                               const NamedTensors &batch) {
  if (getRole(argument) != Role::Input || !isa<ArrayType>(argument.getType()))
    return nullptr;
  auto given = batch.find(graph::getName(argument));
  return given == batch.end() ? nullptr : &given->second;
}

void headwater::bindBatch(Interpreter &interpreter, Model model,
                          const NamedTensors &batch) {
  for (BlockArgument argument : model.getArguments()) {
    const Tensor *given = findInput(argument, batch);
    if (!given)
      continue;
    auto tensor = convertTensor(*given, getDType(elementTypeOf(argument)),
                                graph::getName(argument));
    if (tensor.ok())
      interpreter.bind(argument, *tensor).IgnoreError();
  }
}

bool headwater::findSizes(Model model, const NamedTensors &batch,
                          llvm::StringMap<int64_t> &sizes, double patience) {
  sizes[kRankSymbol] = 0;
  sizes[kRanksSymbol] =
      plan::getAssumedRanks(model.getFunction()->getParentOfType<ModuleOp>());

  for (BlockArgument argument : model.getArguments())
    if (const Tensor *given = findInput(argument, batch))
      for (auto [extent, size] :
           llvm::zip(shapeOf(argument), given->getShape()))
        if (extent.isSymbol())
          sizes.try_emplace(extent.getAtom()->name, size);

  Interpreter interpreter;
  bindBatch(interpreter, model, batch);
  for (ReadExtentOp read : model.getBody().getOps<ReadExtentOp>()) {
    StringRef name = read.getCount().getAtom()->name;
    if (sizes.contains(name))
      continue;
    Value value = findAffordable(read.getValue(), sizes, patience);
    constexpr double grace = 16;
    if (countElements(value, sizes) > grace * patience)
      return false;
    if (auto count = interpreter.evaluate(value); count.ok())
      sizes[name] = count->getElements<int64_t>()[0];
  }
  return true;
}
