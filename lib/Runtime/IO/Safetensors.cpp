// The .safetensors format: the length of a header, the header as JSON, and the
// elements of every tensor.

#include "Formats.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>

using namespace headwater;
using nlohmann::json;

static constexpr const char *kMetadataKey = "__metadata__";

/// The format's own limit.
static constexpr uint64_t kLargestHeader = 100'000'000;

static constexpr std::pair<std::string_view, DType> kTypeNames[] = {
    {"BOOL", DType::Bool}, {"I8", DType::I8},   {"I16", DType::I16},
    {"I32", DType::I32},   {"I64", DType::I64}, {"U8", DType::U8},
    {"U16", DType::U16},   {"U32", DType::U32}, {"U64", DType::U64},
    {"F16", DType::F16},   {"F32", DType::F32}, {"F64", DType::F64},
    {"BF16", DType::BF16}};

namespace {
class SafetensorsFile final : public TensorFile {
public:
  explicit SafetensorsFile(MappedFile file)
      : TensorFile(file.getPath()), file(std::move(file)) {}

  absl::Status readHeader();

private:
  struct Entry {
    std::string type;
    std::vector<int64_t> shape;
    uint64_t offset;
    uint64_t size;
  };

  /// Throws if `header` has another form than the format gives it.
  absl::Status readEntries(const json &header, uint64_t start);

  absl::StatusOr<StoredTensor> locate(size_t index) const override;

  MappedFile file;
  std::vector<Entry> entries;
};
} // namespace

static absl::Status makeTruncationError() {
  return absl::DataLossError(
      "the file is truncated or damaged; save or copy it again");
}

static absl::Status makeHeaderError() {
  return absl::DataLossError("its safetensors header is damaged");
}

/// The library would turn any other number into one, however large it is.
static bool holdsIntegers(const json &list) {
  return std::ranges::all_of(list, &json::is_number_integer);
}

absl::Status SafetensorsFile::readHeader() {
  std::string_view text = file.getText();
  uint64_t length;
  std::memcpy(&length, text.data(), sizeof(length));
  if (length > text.size() - sizeof(length) || length > kLargestHeader)
    return makeTruncationError();

  // Shapes lie three levels down; anything deeper is dropped unread.
  auto isShallow = [](int depth, json::parse_event_t, json &) {
    return depth <= 3;
  };
  try {
    return readEntries(
        json::parse(text.substr(sizeof(length), length), isShallow),
        sizeof(length) + length);
  } catch (const json::exception &) {
    return makeHeaderError();
  }
}

absl::Status SafetensorsFile::readEntries(const json &header, uint64_t start) {
  for (const auto &[name, value] : header.items()) {
    if (name == kMetadataKey) {
      if (!value.is_null())
        value.get_to(metadata);
      continue;
    }
    if (!holdsIntegers(value.at("data_offsets")) ||
        !holdsIntegers(value.at("shape")))
      return makeHeaderError();
    auto begin = value.at("data_offsets").at(0).get<uint64_t>();
    auto end = value.at("data_offsets").at(1).get<uint64_t>();
    if (begin > end || end > file.getBytes().size() - start)
      return makeTruncationError();
    indices.emplace(name, entries.size());
    entries.push_back({value.at("dtype").get<std::string>(),
                       value.at("shape").get<std::vector<int64_t>>(),
                       start + begin, end - begin});
  }
  return absl::OkStatus();
}

absl::StatusOr<StoredTensor> SafetensorsFile::locate(size_t index) const {
  const Entry &entry = entries[index];
  StoredTensor tensor{.shape = entry.shape, .data = file.share(entry.offset)};
  for (auto [name, dtype] : kTypeNames)
    if (name == entry.type)
      tensor.dtype = dtype;
  if (tensor.dtype == DType::Invalid)
    return absl::InvalidArgumentError(
        fmt::format("its type, {}, is not supported", entry.type));
  ABSL_RETURN_IF_ERROR(checkByteSize(tensor, entry.size));
  return tensor;
}

absl::StatusOr<std::unique_ptr<TensorFile>>
headwater::openSafetensors(MappedFile file) {
  auto result = std::make_unique<SafetensorsFile>(std::move(file));
  ABSL_RETURN_IF_ERROR(result->readHeader());
  return result;
}

absl::Status headwater::writeSafetensors(const std::string &path,
                                         const NamedTensors &tensors,
                                         const Metadata &metadata) {
  if (tensors.contains(kMetadataKey))
    return absl::InvalidArgumentError(
        fmt::format("{}: the format reserves the name '{}'; write an .npz file",
                    path, kMetadataKey));

  // The format allows no gaps, so only this order keeps every tensor aligned.
  json header = json::object();
  std::vector<std::span<const std::byte>> contents;
  uint64_t offset = 0;
  for (size_t width : {8, 4, 2, 1}) {
    for (const auto &[name, tensor] : tensors) {
      if (getByteWidth(tensor.getDType()) != width)
        continue;
      const auto *type = std::ranges::find(
          kTypeNames, tensor.getDType(), [](auto kind) { return kind.second; });
      uint64_t end = offset + contents.emplace_back(tensor.getBytes()).size();
      header[name] = {{"dtype", type->first},
                      {"shape", tensor.getShape()},
                      {"data_offsets", {offset, end}}};
      offset = end;
    }
  }
  if (!metadata.empty())
    header[kMetadataKey] = metadata;

  std::string text;
  try {
    text = header.dump();
  } catch (const json::type_error &) {
    return absl::InvalidArgumentError(fmt::format(
        "{}: cannot write a tensor whose name is not valid UTF-8", path));
  }
  text.append(-text.size() % 8, ' ');
  uint64_t length = text.size();

  ABSL_ASSIGN_OR_RETURN(OutputFile output, OutputFile::create(path));
  ABSL_RETURN_IF_ERROR(output.write(std::as_bytes(std::span(&length, 1))));
  ABSL_RETURN_IF_ERROR(output.write(text));
  for (std::span<const std::byte> bytes : contents)
    ABSL_RETURN_IF_ERROR(output.write(bytes));
  return output.commit();
}
