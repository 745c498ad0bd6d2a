"""Lets a framework that names CUDA outright run on the CPU."""

from types import SimpleNamespace

import torch


class Stream(torch.cpu.Stream):
    def record_event(self):
        return Event()


class Event(torch.cpu.Event):
    pass


def redirect_cuda():
    """Points the parts of torch.cuda that the dispatchers use at the CPU, for this process."""
    stream, zeros = Stream(), torch.zeros

    def zeros_on_cpu(*size, device=None, **options):
        return zeros(*size, device="cpu" if device == "cuda" else device, **options)

    torch.zeros = zeros_on_cpu
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.stream = Stream, Event, torch.cpu.stream
    torch.cuda.current_stream = lambda device=None: stream
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=32)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.accelerator.synchronize = lambda device=None: None
