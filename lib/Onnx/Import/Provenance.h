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

/// For each initializer that the records settle, whether a parameter of the
/// model went into it. That may have been a frozen one.
llvm::StringMap<bool> readProvenance(const onnx::GraphProto &graph);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_PROVENANCE_H
