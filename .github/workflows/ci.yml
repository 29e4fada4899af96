name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: Linux (${{ matrix.runner }})
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for torch's default build
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: bash .ci/run

  macos:
    name: macOS (MoltenVK from Homebrew)
    runs-on: macos-15
    timeout-minutes: 60
    env:
      DEV_TOOLCHAIN: system
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ./dev exec executorch-vulkan devices
      - run: ./dev exec executorch-vulkan selftest
      - run: ./dev test

  fallbacks:
    name: Linux (Debian's ${{ matrix.alternate }})
    strategy:
      fail-fast: false
      matrix:
        alternate: [mesa, swiftshader, glslang]
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ./dev test-with ${{ matrix.alternate }}

  android:
    name: Android arm64 (build only)
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      EXECUTORCH_PREFIX: ${{ github.workspace }}/build/executorch-android
    steps:
      - uses: actions/checkout@v4
      # ExecuTorch's wheel has no Android libraries, and its build wants a folder of exactly this name.
      - uses: actions/checkout@v4
        with:
          repository: pytorch/executorch
          ref: v1.5.1
          path: build/source/executorch
          submodules: recursive
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the build tools
        run: |
          sudo rm -rf /usr/share/dotnet /opt/ghc
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends flatbuffers-compiler libflatbuffers-dev
          pip install torch==2.13.0 pyyaml "cmake>=3.28"
      - name: Build ExecuTorch
        run: |
          cmake -S build/source/executorch -B build/executorch -DCMAKE_BUILD_TYPE=Release \
            --toolchain "$ANDROID_NDK/build/cmake/android.toolchain.cmake" \
            -DANDROID_ABI=arm64-v8a -DANDROID_PLATFORM=android-28 -DCMAKE_INSTALL_PREFIX="$EXECUTORCH_PREFIX" \
            -DEXECUTORCH_ENABLE_LOGGING=ON -DEXECUTORCH_ENABLE_PROGRAM_VERIFICATION=ON \
            -DEXECUTORCH_BUILD_EXTENSION_MODULE=ON -DEXECUTORCH_BUILD_EXTENSION_DATA_LOADER=ON \
            -DEXECUTORCH_BUILD_EXTENSION_FLAT_TENSOR=ON -DEXECUTORCH_BUILD_EXTENSION_NAMED_DATA_MAP=ON
          cmake --build build/executorch --parallel "$(nproc)" --target install
      - name: Build the backend and the runner
        run: |
          cmake --preset android
          cmake --build --preset android --parallel "$(nproc)"
      - uses: actions/upload-artifact@v4
        with:
          name: android-runner
          path: build/android/**/executorch-vulkan-runner
          if-no-files-found: error
