"""Stops the tests from contacting any host but this machine, through Python's sockets or through curl."""

import importlib.util
import ipaddress
import socket
from contextlib import ExitStack, contextmanager
from unittest import mock
from urllib.parse import urlsplit


class OutsideContact(BaseException):
    """A test tried to contact another host. It is no Exception, so that no library can catch it and carry on."""


def is_this_machine(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


@contextmanager
def connecting_only_to(is_allowed=is_this_machine):
    """Raise `OutsideContact` before any connection to, or look-up of, a host that is not allowed."""

    def check(host):
        if not is_allowed(host):
            raise OutsideContact(host)

    def checked_connect(connect):
        def checked(sock, address):
            if sock.family in (socket.AF_INET, socket.AF_INET6):
                check(address[0])
            return connect(sock, address)

        return checked

    def checked_lookup(host, *arguments, lookup=socket.getaddrinfo, **options):
        check(host)
        return lookup(host, *arguments, **options)

    with ExitStack() as stack:
        for name in ("connect", "connect_ex"):
            stack.enter_context(mock.patch.object(socket.socket, name, checked_connect(getattr(socket.socket, name))))
        stack.enter_context(mock.patch.object(socket, "getaddrinfo", checked_lookup))
        if importlib.util.find_spec("curl_cffi"):
            from curl_cffi import Curl, CurlOpt

            def checked_option(curl, option, value, setopt=Curl.setopt):
                if option == CurlOpt.URL:
                    check(urlsplit(value).hostname)
                return setopt(curl, option, value)

            stack.enter_context(mock.patch.object(Curl, "setopt", checked_option))
        yield
