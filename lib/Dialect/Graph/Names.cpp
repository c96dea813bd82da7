#include "headwater/Dialect/Graph/Names.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/GlobPattern.h"

using namespace mlir;
using namespace headwater::graph;

/// The first few names, quoted.
static std::string list(ArrayRef<std::string> names) {
  constexpr size_t shown = 8;
  std::string text = "'" + llvm::join(names.take_front(shown), "', '") + "'";
  if (names.size() > shown)
    text += " and " + std::to_string(names.size() - shown) + " more";
  return names.empty() ? "none" : text;
}

Model::Argument headwater::graph::describeArgument(BlockArgument argument) {
  return {getName(argument), argument.getType(), getRole(argument),
          getData(argument)};
}

llvm::StringMap<BlockArgument> headwater::graph::indexArguments(Model model) {
  llvm::StringMap<BlockArgument> arguments;
  for (BlockArgument argument : model.getArguments())
    arguments[getName(argument)] = argument;
  return arguments;
}

FailureOr<Model::Result> headwater::graph::findOutput(Model model,
                                                      StringRef name) {
  SmallVector<Model::Result> outputs = model.getResults();
  llvm::erase_if(outputs, [](auto &result) { return !result.updates.empty(); });
  // The only output stays so once gradients stand beside it.
  if (name.empty() && outputs.size() > 1) {
    llvm::StringSet<> gradients;
    for (BlockArgument argument : model.getArguments())
      gradients.insert(getName(argument) + kGradientSuffix.str());
    llvm::erase_if(outputs, [&](const Model::Result &result) {
      return gradients.contains(result.name);
    });
  }
  SmallVector<std::string> names;
  for (Model::Result &output : outputs) {
    if (output.name == (name.empty() ? "loss" : name) ||
        (name.empty() && outputs.size() == 1))
      return output;
    names.push_back(output.name);
  }
  InFlightDiagnostic error = emitError(model.getFunction().getLoc());
  if (name.empty())
    return error << "no output is named 'loss'; choose one with --of: "
                 << list(names);
  return error << "no output is named '" << name << "'; the outputs are "
               << list(names);
}

FailureOr<SmallVector<BlockArgument>>
headwater::graph::findArguments(Model model, ArrayRef<std::string> patterns) {
  auto names = llvm::map_to_vector(
      model.getArguments(), [](BlockArgument arg) { return getName(arg); });
  llvm::StringSet<> known(llvm::from_range, names), chosen;
  for (const std::string &pattern : patterns) {
    if (known.contains(pattern)) {
      chosen.insert(pattern);
      continue;
    }
    auto glob = llvm::expectedToOptional(llvm::GlobPattern::create(pattern));
    auto matches = llvm::make_filter_range(
        names, [&](StringRef name) { return glob && glob->match(name); });
    if (matches.empty())
      return emitError(model.getFunction().getLoc())
             << "no input or weight matches '" << pattern << "'; there are "
             << list(names);
    chosen.insert_range(matches);
  }
  return llvm::filter_to_vector(model.getArguments(), [&](BlockArgument arg) {
    return chosen.contains(names[arg.getArgNumber()]);
  });
}

LogicalResult headwater::graph::checkNamesAreFree(Model model,
                                                  ArrayRef<std::string> names) {
  llvm::StringSet<> taken;
  for (BlockArgument argument : model.getArguments())
    taken.insert(getName(argument));
  for (const Model::Result &result : model.getResults())
    taken.insert(result.name);
  for (const std::string &name : names)
    if (!taken.insert(name).second)
      return emitError(model.getFunction().getLoc())
             << "cannot add '" << name
             << "': the model already has a tensor of that name";
  return success();
}

bool headwater::graph::comesFrom(Operation *op, StringRef pattern) {
  auto glob = llvm::expectedToOptional(llvm::GlobPattern::create(pattern));
  return llvm::any_of(getNodeNames(op->getLoc()), [&](StringRef name) {
    return name == pattern || (glob && glob->match(name));
  });
}

bool headwater::graph::comesFromAny(Operation *op,
                                    ArrayRef<std::string> patterns) {
  return llvm::any_of(
      patterns, [&](StringRef pattern) { return comesFrom(op, pattern); });
}

std::string headwater::graph::summarizeNodes(ArrayRef<Operation *> ops) {
  llvm::MapVector<StringRef, SmallVector<Operation *>> byType;
  for (Operation *op : ops) {
    auto opaque = dyn_cast<OpaqueOp>(op);
    byType[opaque ? opaque.getOpType() : op->getName().stripDialect()]
        .push_back(op);
  }
  std::string text;
  llvm::raw_string_ostream os(text);
  llvm::interleaveComma(byType, os, [&](auto &entry) {
    auto &[type, nodes] = entry;
    os << type;
    if (nodes.size() > 1)
      os << " x" << nodes.size();
    if (auto names = getNodeNames(nodes[0]->getLoc()); !names.empty())
      os << " (" << names[0] << (nodes.size() > 1 ? ", ...)" : ")");
    if (auto reason = nodes[0]->template getAttrOfType<StringAttr>("reason"))
      os << " [" << reason.getValue() << "]";
  });
  return text;
}

std::string headwater::graph::explainType(Value value) {
  auto isUntyped = [](Value operand) {
    return !isa<ArrayType>(operand.getType()) &&
           operand.getDefiningOp<OpaqueOp>();
  };
  if (isa<ArrayType>(value.getType()))
    return "is not a tensor of floats";
  if (!isUntyped(value))
    return "is not a tensor of a supported type and known rank";
  Operation *op = value.getDefiningOp();
  while (llvm::any_of(op->getOperands(), isUntyped))
    op = (*llvm::find_if(op->getOperands(), isUntyped)).getDefiningOp();
  return "has no known type, after " + summarizeNodes(op);
}
