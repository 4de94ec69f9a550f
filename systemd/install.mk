# What `make install` adds for operators: units, the system unit's user, and man pages.

SYSTEM_UNIT_DIR ?= $(PREFIX)/lib/systemd/system
# Under share, since systemd looks there for a PREFIX of /usr, /usr/local and ~/.local alike.
USER_UNIT_DIR ?= $(PREFIX)/share/systemd/user

# $(call install_units,system or user,folder)
define install_units
	install -D -m 644 -t "$(DESTDIR)$(2)" systemd/$(1)/tensord.socket
	sed 's|@PREFIX@|$(PREFIX)|' systemd/$(1)/tensord.service.in > "$(DESTDIR)$(2)/tensord.service"
	chmod 644 "$(DESTDIR)$(2)/tensord.service"
endef

.PHONY: install-systemd
install: install-systemd
install-systemd:
	$(call install_units,system,$(SYSTEM_UNIT_DIR))
	$(call install_units,user,$(USER_UNIT_DIR))
	install -D -m 644 systemd/sysusers.conf "$(DESTDIR)$(PREFIX)/lib/sysusers.d/tensord.conf"
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/man/man1" systemd/man/*.1
