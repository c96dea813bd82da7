// What PyTorch's exporter records of where each initializer came from.

#ifndef HEADWATER_LIB_ONNX_IMPORT_PROVENANCE_H
#define HEADWATER_LIB_ONNX_IMPORT_PROVENANCE_H

#include "ModelFile.h"

namespace headwater::onnx_import {

/// The value under `key`, or nothing.
template <typename Proto>
llvm::StringRef getMetadata(const Proto &proto, llvm::StringRef key) {
  for (const onnx::StringStringEntryProto &entry : proto.metadata_props())
    if (entry.key() == key)
      return entry.value();
  return {};
}

struct Provenance {
  explicit Provenance(const onnx::GraphProto &graph);

  /// Records `isParameter` in a graph that is made from that one.
  void writeTo(onnx::GraphProto &graph) const;

  /// For each initializer that the records settle, whether a parameter of the
  /// model went into it. That may have been a frozen one.
  llvm::StringMap<bool> isParameter;
  /// The parameters that a node should read, but that no initializer stands
  /// for. Most have been merged with an equal one.
  std::vector<std::string> lost;
  /// The initializers that were computed from a parameter and another weight.
  std::vector<std::string> mixed;
  /// Those that were computed from a parameter which also stands elsewhere.
  std::vector<std::string> split;
};

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_PROVENANCE_H
