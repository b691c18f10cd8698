"""Real Redis servers on loopback, from configuration files: alone, behind Sentinels, and as a cluster."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import redis

from intarsia_stack.processes import Child, Nursery, free_port
from intarsia_stack.redis_server import answers
from testbed.redis_server import redis_program, wait_until

PASSWORD = "redis-secret"
SENTINEL_PASSWORD = "sentinel-secret"


class Node(Child):
    """`admin` is a client on its Unix socket. With `tls`, a folder of certificates, its port speaks TLS."""

    def __init__(self, nursery, *lines, program=None, sentinel=False, tls=None):
        self.port = free_port()
        folder = nursery.folder / str(self.port)
        folder.mkdir()
        self.socket = folder / "sock"
        listening = [f"port {self.port}"]
        if tls:
            listening = ["port 0", f"tls-port {self.port}", "tls-auth-clients no"]
            listening += ["tls-replication yes", "tls-cluster yes", f'tls-ca-cert-file "{tls}/ca.pem"']
            listening += [f'tls-cert-file "{tls}/cert.pem"', f'tls-key-file "{tls}/key.pem"']
        common = ["bind 127.0.0.1", f'dir "{folder}"', f'unixsocket "{self.socket}"']
        password = SENTINEL_PASSWORD if sentinel else PASSWORD
        (folder / "conf").write_text("\n".join([*listening, *common, f"requirepass {password}", *lines, ""]))
        command = [program or redis_program(), folder / "conf", *["--sentinel"] * sentinel]
        super().__init__(nursery, f"Redis {self.port}", [*map(str, command)], {}, folder / "log")
        self.admin = redis.Redis(unix_socket_path=str(self.socket), password=password, protocol=2)
        self.address = f"127.0.0.1:{self.port}"

    def start(self):
        def is_up():
            assert self.running, self.log_file.read_text()
            return answers(self.socket)

        super().start()
        wait_until(is_up, what=f"{self.name} to start")


@contextmanager
def nodes(**common):
    """A function that starts a Node."""
    with ExitStack() as cleanup:
        nursery = Nursery()
        cleanup.callback(nursery.close)

        def start(*lines, **options):
            node = Node(nursery, *lines, **common, **options)
            cleanup.callback(node.kill)
            cleanup.callback(node.admin.close)
            node.start()
            return node

        yield start


@dataclass
class Replicated:
    url: str
    servers: list
    sentinels: list

    def primary(self):
        """As the last Sentinel has it."""
        port = self.sentinels[-1].admin.sentinel_master("queue")["port"]
        return next(server for server in self.servers if server.port == port)

    def watch_closely(self):
        """Not from the start, when a busy machine would cause failovers of its own."""
        for sentinel in self.sentinels:
            sentinel.admin.sentinel_set("queue", "down-after-milliseconds", 2000)

    def wait_until_whole(self):
        """Every live server is in step with the primary, and every live Sentinel knows it."""

        def is_whole():
            primary = self.primary()
            ports = {server.port for server in self.servers if server.running and server is not primary}
            if not primary.running:
                return False
            with primary.admin.client() as connection:
                connection.publish("in-step", "")
                if connection.wait(len(ports), 100) < len(ports):
                    return False
            for sentinel in (each.admin for each in self.sentinels if each.running):
                seen = {
                    r["port"] for r in sentinel.sentinel_slaves("queue") if r["master-link-status"] == "ok"
                }
                if ports - seen or len(sentinel.sentinel_sentinels("queue")) < len(self.sentinels) - 1:
                    return False
            return True

        wait_until(is_whole, 180, "replicas and Sentinels to settle", interval=0.1)


def start_replicated(start, replicas=2, sentinels=3, query=""):
    shared = ['save ""', f"masterauth {PASSWORD}", "repl-diskless-sync-delay 0"]
    servers = [start(*shared)]
    servers += [start(*shared, f"replicaof 127.0.0.1 {servers[0].port}") for _ in range(replicas)]
    wait_until(lambda: all(s.admin.info("replication")["master_link_status"] == "up" for s in servers[1:]))
    watch = [
        f"sentinel monitor queue 127.0.0.1 {servers[0].port} {sentinels // 2 + 1}",
        f"sentinel auth-pass queue {PASSWORD}",
        "sentinel down-after-milliseconds queue 60000",
        "sentinel failover-timeout queue 5000",
    ]
    watchers = [start(*watch, sentinel=True) for _ in range(sentinels)]
    hosts = ",".join(sentinel.address for sentinel in watchers)
    scheme = "rediss" if "ssl_" in query else "redis"
    url = f"{scheme}+sentinel://:{PASSWORD}@{hosts}/queue?sentinel_password={SENTINEL_PASSWORD}{query}"
    return Replicated(url, servers, watchers)


def start_cluster(start, *lines):
    """Two shards."""
    bus_ports = [free_port(), free_port()]
    shared = ['save ""', "cluster-enabled yes", "cluster-require-full-coverage no", *lines]
    first, second = shards = [start(*shared, f"cluster-port {port}") for port in bus_ports]
    first.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
    second.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
    first.admin.execute_command("CLUSTER", "MEET", "127.0.0.1", second.port, bus_ports[1])

    def is_ready(shard):
        info = shard.admin.execute_command("CLUSTER", "INFO")
        return b"cluster_state:ok" in info and b"cluster_slots_ok:16384" in info

    wait_until(lambda: all(map(is_ready, shards)), what="the cluster to form")
    return shards
