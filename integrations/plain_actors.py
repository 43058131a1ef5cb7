"""A parameter server with two workers, under ClusterGuard. The server leaks."""

import time

import ray
import torch

from leakguard.cluster import ClusterGuard


@ray.remote(num_cpus=0)
class ParameterServer:
    def __init__(self):
        self.weights = torch.zeros(20_000)
        self.versions = []

    def apply(self, *gradients):
        self.weights = self.weights - 0.1 * torch.stack(gradients).mean(0)
        self.versions.append(self.weights)
        return self.weights


@ray.remote(num_cpus=0)
class Worker:
    def gradient(self, weights):
        time.sleep(0.02)
        return weights - torch.rand_like(weights)


ray.init(include_dashboard=False)
with ClusterGuard(output_dir="runs/actors") as guard:
    server, workers = ParameterServer.remote(), [Worker.remote() for _ in range(2)]
    weights = torch.zeros(20_000)
    for _ in range(5000):
        gradients = [worker.gradient.remote(weights) for worker in workers]
        weights = ray.get(server.apply.remote(*gradients))
        if guard.findings:
            break

for finding in guard.findings:
    print(finding.process, finding.holder, finding.source)
