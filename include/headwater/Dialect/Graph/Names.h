// Finding the parts of a model that the user names. Errors are diagnostics that
// say what there is to choose from.

#ifndef HEADWATER_DIALECT_GRAPH_NAMES_H
#define HEADWATER_DIALECT_GRAPH_NAMES_H

#include "headwater/Dialect/Graph/Model.h"

#include "llvm/ADT/StringMap.h"

namespace headwater::graph {

/// What is added to a name to give that of its gradient.
inline constexpr llvm::StringLiteral kGradientSuffix = "_grad";

/// Marks a function whose weights are updated even by a gradient that is known
/// to be zero.
inline constexpr llvm::StringLiteral kUpdateAll = "graph.update_all";

/// What the state `kLossScale` stands for while it is zero.
inline constexpr double kFirstLossScale = 65536;

/// What `Model::addArguments` needs in order to add the same argument again.
Model::Argument describeArgument(mlir::BlockArgument argument);

/// Each argument under its name.
llvm::StringMap<mlir::BlockArgument> indexArguments(Model model);

/// The output called `name`. Without a name, the one called "loss", else the
/// only one.
mlir::FailureOr<Model::Result> findOutput(Model model, llvm::StringRef name);

/// The arguments that `patterns` name, in the model's order. Each pattern is an
/// exact name, else a glob, and must match something.
mlir::FailureOr<llvm::SmallVector<mlir::BlockArgument>>
findArguments(Model model, llvm::ArrayRef<std::string> patterns);

/// Fails if an argument or a result already has one of these names.
mlir::LogicalResult checkNamesAreFree(Model model,
                                      llvm::ArrayRef<std::string> names);

/// Whether `op` comes from a node that `pattern` names, exactly or as a glob.
bool comesFrom(mlir::Operation *op, llvm::StringRef pattern);
bool comesFromAny(mlir::Operation *op, llvm::ArrayRef<std::string> patterns);

/// "MyRope x2 (/layers.0/rope, ...), MyNorm (/norm)"
std::string summarizeNodes(llvm::ArrayRef<mlir::Operation *> ops);

/// For a value that is no array of floats: "is not a tensor of floats", or "has
/// no known type, after MyRope (/layers.0/rope)".
std::string explainType(mlir::Value value);

} // namespace headwater::graph

#endif // HEADWATER_DIALECT_GRAPH_NAMES_H
