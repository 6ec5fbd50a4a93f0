"""Building the kernels for Arm and calling them under qemu, with the usual Python around them."""

import ctypes
import shutil
import struct
import subprocess
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from genbench.engines import cpu_step
from genbench.kernels import cpu
from genbench.targets.host import I8MM, NEON
from genbench.workloads.vocoder import engines as vocoder

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
needs_qemu = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(QEMU)), reason="needs qemu-user and g++-aarch64-linux-gnu"
)
# Graviton2's core has no i8mm, so a stray instruction faults.
CORES = {NEON: "neoverse-n1", I8MM: "max"}
_BASE = 2**33
_ARGUMENTS = 10
_GAP = b"\xff" * 64


def build_driver(folder):
    source, driver = Path(__file__).with_name("arm_driver.cpp"), folder / "arm_driver"
    subprocess.run([COMPILER, f"-DBASE={_BASE}", source, "-o", driver], check=True)
    return driver


class Emulator:
    """While it is patched in, `cpu.build` makes Arm libraries, whose functions run on a copy of their arguments."""

    def __init__(self, driver, monkeypatch, core):
        self.driver, self.core, self.storages = driver, core, {}
        data_ptr = torch.Tensor.data_ptr

        def noted(tensor):
            storage = tensor.untyped_storage()
            self.storages[storage.data_ptr()] = storage
            return data_ptr(tensor)

        monkeypatch.setenv("CXX", COMPILER)
        monkeypatch.setattr(torch.Tensor, "data_ptr", noted)
        monkeypatch.setattr(cpu, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda at: _Library(self, at)}))
        # Libraries that were loaded for this CPU stay cached, and none of these joins them.
        build = cpu.build.__wrapped__
        for module in (cpu, cpu_step, vocoder):
            monkeypatch.setattr(module, "build", build)
        monkeypatch.setattr(cpu, "linear_library", cache(cpu.linear_library.__wrapped__))

    def call(self, library, name, *arguments):
        memory, file = _Memory(self.storages), self.driver.with_name("memory")
        for at, each in enumerate(arguments):
            struct.pack_into("q", memory.bytes, 8 * at, memory.word_for(each))
        file.write_bytes(memory.bytes)
        command = [QEMU, "-L", "/usr/aarch64-linux-gnu", "-cpu", self.core, self.driver, library, name, file]
        subprocess.run(command, check=True, cwd=file.parent)
        after = file.read_bytes()
        for start, at in memory.places.items():
            size = self.storages[start].nbytes()
            assert after[at + size :].startswith(_GAP), f"{name} wrote past a tensor"
            ctypes.memmove(start, after[at : at + size], size)
        return struct.unpack_from("q", after)[0]


class _Library:
    def __init__(self, emulator, path):
        self._emulator, self._name = emulator, path

    def __getattr__(self, name):
        setattr(self, name, partial(self._emulator.call, self._name, name))
        return getattr(self, name)


class _Memory:
    """All that some arguments point to, in one block, with the pointers moved. NaNs lie between the parts."""

    def __init__(self, storages):
        self.bytes, self.places, self._storages = bytearray(8 * _ARGUMENTS), {}, storages
        self._arrays = {}

    def word_for(self, value):
        if isinstance(value, ctypes.Structure | ctypes.Array):
            self._note_arrays(value._objects)
            at = self._append(bytes(value))
            self._move_pointers(value, at)
            return _BASE + at
        for start, storage in self._storages.items():
            if value and start <= value < start + storage.nbytes():
                if start not in self.places:
                    self.places[start] = self._append(ctypes.string_at(start, storage.nbytes()))
                return _BASE + self.places[start] + value - start
        return value or 0

    def _note_arrays(self, kept):
        """A pointer has no length, but its structure keeps the array alive, among nested dicts and tuples."""
        if isinstance(kept, ctypes.Array):
            self._arrays[ctypes.addressof(kept)] = kept
        for each in kept.values() if isinstance(kept, dict) else kept if isinstance(kept, tuple) else ():
            self._note_arrays(each)

    def _append(self, data):
        self.bytes += _GAP[: -len(self.bytes) % len(_GAP)]
        at = len(self.bytes)
        self.bytes += data + _GAP
        return at

    def _move_pointers(self, whole, at):
        if isinstance(whole, ctypes.Array):
            parts = [(whole._type_, each, i * ctypes.sizeof(whole._type_)) for i, each in enumerate(whole)]
        else:
            parts = [(kind, getattr(whole, name), getattr(type(whole), name).offset) for name, kind in whole._fields_]
        for kind, value, offset in parts:
            if isinstance(value, ctypes.Structure):
                self._move_pointers(value, at + offset)
            elif kind is ctypes.c_void_p:
                struct.pack_into("q", self.bytes, at + offset, self.word_for(value))
            elif isinstance(value, ctypes._Pointer) and value:
                # `scratch_bytes` gets a copy of the batch, which keeps none, and follows none of its pointers.
                array = self._arrays.get(ctypes.addressof(value.contents))
                struct.pack_into("q", self.bytes, at + offset, self.word_for(array))
