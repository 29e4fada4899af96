#include "executor/weights.h"

#include <cinttypes>

#include "core/checksum.h"

namespace executorch_vulkan {
namespace {

template <typename Use>
Error with_data(const NamedDataMap* map, const format::Data* data, Use use) {
  if (data_size(data) == 0) return use(nullptr, 0);
  const char* key = data->key()->c_str();
  constexpr const char* kMissing = "the weight %s is missing: if the model has .ptd files, load them with it";
  if (map == nullptr) return fail(Error::InvalidExternalData, kMissing, key);
  const auto loaded = map->get_data(key);
  if (loaded.error() == Error::NotFound) return fail(Error::InvalidExternalData, kMissing, key);
  if (!loaded.ok()) {
    return fail(loaded.error(), "the weight %s could not be read, so its file may be truncated: %s", key,
                executorch::runtime::to_string(loaded.error()));
  }
  if (loaded->size() != data->size()) {
    return fail(Error::InvalidExternalData, "the weight %s has %zu bytes, not %" PRIu64, key, loaded->size(),
                data->size());
  }
  if (checksum(loaded->data(), loaded->size()) != data->checksum()) {
    return fail(Error::InvalidExternalData, "the weight %s is damaged: its checksum differs", key);
  }
  return use(static_cast<const uint8_t*>(loaded->data()), loaded->size());
}

}  // namespace

Error upload(const NamedDataMap* map, const format::Buffer& description, const Buffer& buffer, Uploader& uploader) {
  return with_data(map, description.data(),
                   [&](const uint8_t* bytes, size_t size) { return uploader.fill_buffer(buffer, bytes, size); });
}

Error upload(const NamedDataMap* map, const format::Image& description, const Image& image, Uploader& uploader) {
  return with_data(map, description.data(), [&](const uint8_t* bytes, size_t /*size*/) {
    return uploader.fill_image(image, description, bytes);
  });
}

}  // namespace executorch_vulkan
