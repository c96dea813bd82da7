// The names in a model: what defines them, and in which order nodes can run.

#ifndef HEADWATER_LIB_ONNX_IMPORT_STRUCTURE_H
#define HEADWATER_LIB_ONNX_IMPORT_STRUCTURE_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringSet.h"

#include <onnx/onnx_pb.h>

namespace headwater::onnx_import {

/// Puts every graph's nodes in an order in which they can run. Rejects cycles,
/// names without one definition, recursion, and models past the limits.
void sortAndCheck(onnx::ModelProto &model);

/// The outer names that the subgraphs of `node` use.
llvm::SmallVector<llvm::StringRef> getCaptures(const onnx::NodeProto &node);

/// The node's own name, or else one made of its type and first output.
std::string getNodeName(const onnx::NodeProto &node);

/// The default domain has two spellings, of which this gives the empty one.
llvm::StringRef getDomain(llvm::StringRef domain);

/// What a local function, and the nodes that call it, are looked up by.
std::string getFunctionKey(const onnx::FunctionProto &function);
std::string getFunctionKey(const onnx::NodeProto &call);

/// Whether `pattern` is `name`, or a glob that matches it.
bool matches(llvm::StringRef pattern, llvm::StringRef name);
bool matchesAny(llvm::ArrayRef<std::string> patterns, llvm::StringRef name);

/// The names that nodes of `opTypes` read, in `graph` and in its subgraphs.
llvm::StringSet<> findOperands(const onnx::GraphProto &graph,
                               llvm::ArrayRef<llvm::StringRef> opTypes);

/// The tensors that pass through a function which keeps a learned number in
/// range, as a temperature or a gate does. A constant would be stored as the
/// function's result.
inline llvm::StringSet<> findSquashed(const onnx::GraphProto &graph) {
  return findOperands(graph, {"Exp", "Sigmoid", "Softplus", "Tanh"});
}

/// Erases the inputs, initializers or the like that have one of `names`.
template <typename Proto>
void eraseNamed(google::protobuf::RepeatedPtrField<Proto> &list,
                const llvm::StringSet<> &names) {
  llvm::erase_if(
      list, [&](const Proto &item) { return names.contains(item.name()); });
}

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_STRUCTURE_H
