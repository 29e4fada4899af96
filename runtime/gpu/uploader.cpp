#include "gpu/uploader.h"

#include <algorithm>
#include <cstring>

#include "core/tables.h"

namespace executorch_vulkan {
namespace {

// A whole model in one submission has shut phones down.
constexpr VkDeviceSize kChunkBytes = 8U << 20;
constexpr VkDeviceSize kLargestTexel = 16;

Error write_in_place(const Buffer& buffer, const uint8_t* data, size_t size) {
  std::memcpy(buffer.mapped(), data, size);
  std::memset(buffer.mapped() + size, 0, buffer.size - size);
  statistics.uploaded_bytes += static_cast<int64_t>(size);
  return buffer.flush(0, buffer.size);
}

}  // namespace

Uploader::Uploader(std::shared_ptr<Device> device, Commands& commands, uint64_t total_bytes)
    : device_(std::move(device)),
      commands_(commands),
      capacity_(std::min(round_up(total_bytes, kAlignment), kChunkBytes)) {}

Error Uploader::make_room(VkDeviceSize bytes) {
  if (used_ + bytes > capacity_) RETURN_IF_ERROR(finish());
  if (!is_recording_) RETURN_IF_ERROR(commands_.begin());
  is_recording_ = true;
  if (bytes == 0 || used_ != 0) return Error::Ok;
  if (staging_ == nullptr) RETURN_IF_ERROR(create_host_buffer(device_, capacity_, Placement::Upload, staging_));
  commands_.keep(staging_);
  return Error::Ok;
}

VkDeviceSize Uploader::stage(const uint8_t* data, size_t size) {
  const VkDeviceSize offset = used_;
  used_ += round_up(size, kLargestTexel);
  std::memcpy(staging_->mapped() + offset, data, size);
  std::memset(staging_->mapped() + offset + size, 0, used_ - offset - size);
  statistics.uploaded_bytes += static_cast<int64_t>(size);
  return offset;
}

Error Uploader::fill_buffer(const Buffer& buffer, const uint8_t* data, size_t size) {
  if (buffer.mapped() != nullptr && size != 0) return write_in_place(buffer, data, size);
  for (size_t done = 0; done < size;) {
    RETURN_IF_ERROR(make_room(kLargestTexel));
    const size_t bytes = std::min<VkDeviceSize>(size - done, capacity_ - used_);
    const VkBufferCopy copy = {stage(data + done, bytes), done, round_up(bytes, kLargestTexel)};
    device_->vk.CmdCopyBuffer(commands_.current(), staging_->handle.get(), buffer.handle.get(), 1, &copy);
    done += bytes;
  }
  const VkDeviceSize covered = round_up(size, kLargestTexel);
  if (covered == buffer.size) return Error::Ok;
  RETURN_IF_ERROR(make_room(0));
  device_->vk.CmdFillBuffer(commands_.current(), buffer.handle.get(), covered, buffer.size - covered, 0);
  return Error::Ok;
}

Error Uploader::fill_image(const Image& image, const format::Image& description, const uint8_t* data) {
  RETURN_IF_ERROR(make_room(0));
  constexpr Scope kUsers = kTransfers | kShaders;
  auto layout = make<VkImageMemoryBarrier>(VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER);
  layout.dstAccessMask = kUsers.accesses;
  layout.newLayout = VK_IMAGE_LAYOUT_GENERAL;
  layout.srcQueueFamilyIndex = layout.dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED;
  layout.image = image.handle.get();
  layout.subresourceRange = kWholeImage;
  device_->vk.CmdPipelineBarrier(commands_.current(), VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT, kUsers.stages, 0, 0, nullptr,
                                 0, nullptr, 1, &layout);
  if (is_derived(description)) {  // Its preparation need not write the padding.
    const VkClearColorValue zero{};
    device_->vk.CmdClearColorImage(commands_.current(), image.handle.get(), VK_IMAGE_LAYOUT_GENERAL, &zero, 1,
                                   &kWholeImage);
  }
  if (data == nullptr) return Error::Ok;

  const size_t row_bytes = size_t{texel_bytes(description.format())} * description.width();
  const uint32_t height = description.height();
  const uint64_t total_rows = uint64_t{height} * description.depth();
  for (uint64_t row = 0; row < total_rows;) {
    RETURN_IF_ERROR(make_room(row_bytes));
    const auto room = static_cast<uint32_t>(std::min<uint64_t>((capacity_ - used_) / row_bytes, total_rows - row));
    const auto y = static_cast<uint32_t>(row % height);
    // A copy is a box: whole slices, or rows of one slice.
    const uint32_t rows = std::min(room, height - y);
    const uint32_t slices = rows == height ? room / height : 1;
    VkBufferImageCopy copy{};
    copy.bufferOffset = stage(data + row * row_bytes, row_bytes * rows * slices);
    copy.imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1};
    copy.imageOffset = {0, static_cast<int32_t>(y), static_cast<int32_t>(row / height)};
    copy.imageExtent = {description.width(), rows, slices};
    if (row != 0) commands_.barrier(kTransfers, kTransfers);  // Boxes may share a tile of the image's memory.
    device_->vk.CmdCopyBufferToImage(commands_.current(), staging_->handle.get(), image.handle.get(),
                                     VK_IMAGE_LAYOUT_GENERAL, 1, &copy);
    row += uint64_t{rows} * slices;
  }
  return Error::Ok;
}

Error Uploader::finish() {
  if (!is_recording_) return Error::Ok;
  is_recording_ = false;
  commands_.barrier(kTransfers, kTransfers | kShaders);
  RETURN_IF_ERROR(commands_.end());
  if (staging_ != nullptr) RETURN_IF_ERROR(staging_->flush(0, used_));
  used_ = 0;
  RETURN_IF_ERROR(commands_.run());
  commands_.release_kept();
  return Error::Ok;
}

}  // namespace executorch_vulkan
